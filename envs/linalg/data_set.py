"""Tasks from rows with `query`, `ground_truth` and `stepwise_ground_truths`."""

import json
import re
from collections.abc import Mapping
from typing import Any

from grpoctl import Context, Split, Task, UsageError, content_id, read_rows

from ..prompts import named_split
from .tools import TOOLS, ToolError, value_of

COLUMNS = ("query", "ground_truth", "stepwise_ground_truths")


def data_set_tasks(path: str, split: Split, context: Context) -> list[Task]:
    """A `split` column decides; else training splits by a hash of the query, and other runs use the file whole."""
    data = context.data
    val = _read(data.eval_path) if data.eval_path else {}
    if val and split == "val":
        return list(val.values())
    tasks = [task for name, task in _read(path).items() if name not in val]
    if any(task.data["split"] is not None for task in tasks):
        return [task for task in tasks if named_split(task) == split]
    if not context.training:
        return tasks
    return [task for task in tasks if _hashed_split(task, 0 if val else data.holdout) == split]


def _hashed_split(task: Task, share: float) -> Split:
    place = int(task.id, 16) / 16**16
    return "test" if place < share else "val" if place >= 1 - share else "train"


def _read(path: str) -> dict[str, Task]:
    """A repeated query counts once, so that it cannot be in two splits."""
    tasks: dict[str, Task] = {}
    for row in read_rows(path):
        task = _task(row.data, row.source)
        tasks.setdefault(task.id, task)
    return tasks


def _task(row: Mapping[str, Any], source: str) -> Task:
    if missing := [name for name in COLUMNS if row.get(name) in (None, "")]:
        raise UsageError(f"{source}: there is no {missing[0]}. A linalg row has {', '.join(COLUMNS)}.")
    query, truth, steps = str(row["query"]), _decoded(row["ground_truth"]), _decoded(row["stepwise_ground_truths"])
    try:
        value_of(truth)
    except ToolError as error:
        raise UsageError(f"{source}: ground_truth must be a number or a matrix, in JSON ({error}).") from error
    listed = isinstance(steps, list) and all(isinstance(step, dict) for step in steps)
    # Parquet gives every step every key, with None for the tools that it does not use.
    chain = [name for step in steps for name, result in step.items() if result is not None] if listed else []
    if not chain or not TOOLS.keys() >= set(chain):
        raise UsageError(
            f'{source}: stepwise_ground_truths must be a list like [{{"determinant": -2}}], of: {", ".join(TOOLS)}.'
        )
    written = re.search(r"\[\s*\[[^\[\]]*\](\s*,\s*\[[^\[\]]*\])*\s*\]", query)
    matrix = _decoded(written[0]) if written else None
    data = {"query": query, "matrix": matrix, "chain": chain, "ground_truth": truth, "split": row.get("split")}
    return Task(content_id(query.split()), data, difficulty=len(chain), source=source)


def _decoded(value: Any) -> Any:
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return None
