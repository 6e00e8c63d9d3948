"""What earlier `collect` runs of a run's starting policy say about its training tasks."""

import json
from collections.abc import Sequence

from ...core.errors import UsageError
from ...core.progress import log
from ...core.task import Task
from ...learning.history import Spread, spreads
from ...registry.episodes import EpisodeStore
from ...registry.files import stored_files, storing
from ...registry.grades import group_rewards
from ...registry.home import Home
from ...registry.runs import Run, all_runs
from ...session.origins.conditions import (
    Conditions,
    changed_tasks,
    differences,
    reward_conditions,
    sampling_conditions,
    start_conditions,
)
from ...session.run_log import RunLog

MOST_EXPLAINED = 5


class Unusable(Exception):
    """Says why a collect is not used."""


def collected_spreads(run_log: RunLog, tasks: Sequence[Task]) -> list[Spread]:
    """The collects' groups as they were when the run began. It keeps a copy, since a collect can be resumed."""
    home, name = run_log.home, run_log.name
    if "history_from" not in run_log.run.provenance:
        used = _usable(home, run_log.run, tasks)
        if used:
            with storing(home, name, "history", "history.json") as file:
                file.write_text(json.dumps([spread for found in used.values() for spread in found]))
        run_log.note(history_from=[*used])
    if not (sources := run_log.run.provenance["history_from"]):
        return []
    [stored] = stored_files(home, name, "history")
    if not stored.intact():
        raise UsageError(
            f"{name} cannot go on, because {stored.path}, its copy of the results of {', '.join(sources)}, is damaged. "
            "Put that back as it was, or start a new run."
        )
    return [Spread(*row) for row in json.loads(stored.path.read_text())]


def _usable(home: Home, run: Run, tasks: Sequence[Task]) -> dict[str, list[Spread]]:
    """The groups of each collect that can be used, oldest first. Say which those are, and why others are not."""
    used, unused = {}, []
    for source in all_runs(home):
        if source.played_as == "collect" and source.name != run.settings["train"]["from_run"]:
            try:
                _require_alike(source, run)
                used[source.name] = found = _on_tasks(home, source, tasks)
            except Unusable as reason:
                unused.append(f"History does not use {source.name}: {reason}.")
            else:
                signal = sum(spread.variance > 0 for spread in found)
                log.info(f"History uses {source.name}: {signal} of its {len(found)} groups on train tasks had signal.")
    for line in unused[-MOST_EXPLAINED:]:
        log.info(line)
    if older := unused[:-MOST_EXPLAINED]:
        log.info(f"Nor does it use {len(older)} older collect(s).")
    if not used:
        log.info("With no collect to go by, history learns from this run's own steps.")
    return used


def _require_alike(source: Run, run: Run) -> None:
    if source.status != "done":
        raise Unusable(f"its status is {source.status}")
    if script := source.settings["rollout"]["policy"]:
        raise Unusable(f"the script `{script}` played it, not the model")
    if different := differences(_conditions(source), _conditions(run)):
        raise Unusable(different)
    if run.settings["teacher"]["policy"]:
        raise Unusable("it had no teacher, who gives signal where the policy always fails")


def _conditions(run: Run) -> Conditions:
    tokenizer = {"the tokenizer": run.provenance.get("pins", {}).get("tokenizer")}
    # The start's come second: they have the temperature of training, and not that of evaluation.
    return sampling_conditions(run) | start_conditions(run) | reward_conditions(run) | tokenizer


def _on_tasks(home: Home, source: Run, tasks: Sequence[Task]) -> list[Spread]:
    split, wanted = source.settings["rollout"]["split"] or "train", {task.id for task in tasks}
    if changed := changed_tasks(EpisodeStore(home, source.name).tasks(split), tasks):
        raise Unusable(changed)
    if found := spreads(group for group in group_rewards(home, source.name, 0, split) if group[0] in wanted):
        return found
    raise Unusable("it has no group of two or more scored episodes on a train task")
