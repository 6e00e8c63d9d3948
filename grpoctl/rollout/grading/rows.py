"""Finding, before any weights load, the rows that a reward function cannot read."""

import json
from collections.abc import Sequence
from dataclasses import replace

from ...core.errors import UsageError
from ...core.task import Task
from .arguments import wanted_columns
from .call import Needs
from .worker import CallFailed, RewardWorker

ROWS_AT_ONCE = 500
"""Each batch has the time limit of one call."""

NAMED = 3


def refuse_unreadable(worker: RewardWorker, name: str, needs: Needs, tasks: Sequence[Task]) -> None:
    """Raise for rows that a function cannot read. Rows that agree in the checked columns are checked once."""
    required = [column for column in needs.checked if column in needs.required]
    checked = replace(needs, required=required, optional=needs.checked, any_column=False)
    keys = [json.dumps(wanted_columns(task.data, checked), default=str) for task in tasks]
    distinct = list(dict.fromkeys(keys))
    faults: dict[str, str | None] = {}
    for start in range(0, len(distinct), ROWS_AT_ONCE):
        batch = distinct[start : start + ROWS_AT_ONCE]
        try:
            answer = worker.ask(name, {"check": name, "rows": list(map(json.loads, batch))})
        except CallFailed as failure:
            raise UsageError(f"The tasks could not be checked. {failure}") from failure
        faults |= dict(zip(batch, answer["faults"], strict=True))
    bad = [
        (task.source or f"Task {task.id}", faults[key]) for task, key in zip(tasks, keys, strict=True) if faults[key]
    ]
    if not bad:
        return
    (place, fault), *rest = bad
    others = ", ".join([where.rpartition("/")[2] for where, _ in rest[:NAMED]] + ["..."] * (len(rest) > NAMED))
    also = f" Nor can it read {len(rest)} more: {others}" if rest else ""
    refusal = f"{place}: the reward {name} cannot read this row: {fault}.{also}"
    if "--reward-arg" in str(fault):  # It gives its own cure, and the rows may be fine.
        raise UsageError(refusal)
    cure = f"Mend or remove {'those rows' if rest else 'that row'}"
    if required:
        cure += ", or name the reference with --answer COLUMN (COLUMN.KEY for a part of an object)"
    raise UsageError(f"{refusal}\n{cure}.")
