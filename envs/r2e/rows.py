"""R2E-Gym's rows as tasks. A task holds only what the policy may see; what grades it stays in its `Problem`."""

import json
import re
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from grpoctl import Context, Split, Task, UsageError, content_id, read_rows

from .summary import STATUSES, normalised

DATA_SET = "R2E-Gym/R2E-Gym-Subset"
COLUMNS = ("repo_name", "docker_image", "commit_hash", "problem_statement")


@dataclass(frozen=True)
class Problem:
    task: Task
    expected: Mapping[str, str]
    commit: Any
    """The row's `parsed_commit_content`, which only the expert reads."""


_loaded: dict[str, tuple[object, dict[str, Problem]]] = {}


def problems(source: str) -> dict[str, Problem]:
    """By task id. Bad rows are skipped and named."""
    rows = read_rows(source)
    if source in _loaded and _loaded[source][0] is rows[0]:  # Rows are the same objects while a file is unchanged.
        return _loaded[source][1]
    found, faults = {}, []
    for row in rows:
        try:
            problem = _problem(row.data, row.source)
            found[problem.task.id] = problem
        except ValueError as error:
            faults.append(f"{row.source}: {error}")
    if not found:
        raise UsageError(f"No row of {source} is in R2E-Gym's format. {faults[0]}.")
    if faults:
        warnings.warn(f"Skipped {len(faults)} bad rows. {'; '.join(faults[:3])}.", stacklevel=1)
    _loaded[source] = rows[0], found
    return found


def _problem(row: Mapping[str, Any], source: str) -> Problem:
    if missing := [name for name in COLUMNS if not (isinstance(row.get(name), str) and row[name].strip())]:
        raise ValueError(f"no {' or '.join(missing)}")
    tagged = re.search(r"\[ISSUE\](.*)\[/ISSUE\]", row["problem_statement"], re.DOTALL)
    issue = (tagged[1] if tagged else row["problem_statement"]).strip()
    if not issue:
        raise ValueError("its issue is empty")
    data = {name: row[name] for name in COLUMNS} | {"problem_statement": issue}
    task = Task(content_id(row["repo_name"], row["commit_hash"], issue), data, scenario=row["repo_name"], source=source)
    return Problem(task, _expectation(row.get("expected_output_json")), row.get("parsed_commit_content"))


def _expectation(value: Any) -> dict[str, str]:
    try:
        expected = json.loads(value) if isinstance(value, str) and value.strip() else value
    except ValueError as error:
        raise ValueError(f"expected_output_json is not JSON ({error})") from error
    if not expected:
        raise ValueError("expected_output_json is empty, so a crash would count as a fix")
    if not isinstance(expected, dict) or any(status not in STATUSES for status in expected.values()):
        raise ValueError(f"expected_output_json must map test names to one of {', '.join(STATUSES)}")
    return normalised(expected)


def problem_of(task: Task, context: Context) -> Problem:
    for source in filter(None, (context.data.path or DATA_SET, context.data.eval_path)):
        if problem := problems(source).get(task.id):
            return problem
    raise UsageError(f"The task {task.id} ({task.source}) is no longer in the data.")


def tasks_of(split: Split, context: Context) -> list[Task]:
    data = context.data
    tasks = [problem.task for problem in problems(data.path or DATA_SET).values()]
    given = [problem.task for problem in problems(data.eval_path).values()] if data.eval_path else []
    if data.path and not (context.training or data.use_splits):
        return given if given and split == "val" else tasks
    splits = _by_commit(tasks, 0 if given else data.holdout)
    splits["val"] += given
    # A fix or an issue that is in several splits stays in the one that is held out most.
    above = {"test": [], "val": splits["test"], "train": splits["test"] + splits["val"]}[split]
    taken = {mark for task in above for mark in _marks(task)}
    return [task for task in splits[split] if taken.isdisjoint(_marks(task))]


def _marks(task: Task) -> tuple[str, str]:
    return task.data["commit_hash"], " ".join(task.data["problem_statement"].casefold().split())


def _by_commit(tasks: list[Task], share: float) -> dict[Split, list[Task]]:
    """Fixed cuts through a hash, so that adding rows moves nothing. Of 3 commits or more, each split gets one."""
    places = [int(content_id(task.data["commit_hash"]), 16) / 16**16 for task in tasks]
    ordered = sorted(set(places))
    named: dict[float, Split] = dict.fromkeys(ordered, "train")
    if share and len(ordered) >= 3:
        named.update({place: "test" if place < share else "val" for place in ordered if min(place, 1 - place) < share})
        named.update({ordered[0]: "test", ordered[-1]: "val"})
        if "train" not in named.values():
            named[ordered[len(ordered) // 2]] = "train"
    splits: dict[Split, list[Task]] = {"train": [], "val": [], "test": []}
    for task, place in zip(tasks, places, strict=True):
        splits[named[place]].append(task)
    return splits
