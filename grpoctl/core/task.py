"""Tasks, and the splits that they belong to."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

Split = Literal["train", "val", "test"]
SPLITS: tuple[Split, ...] = ("train", "val", "test")


@dataclass(frozen=True)
class Task:
    """One problem. `id` names its content and is the same in every release; `data` must be JSON.

    Reward functions receive each key of `data` as a column. `source` says where a user can find it (`file:line`).
    """

    id: str
    data: Mapping[str, Any] = field(default_factory=dict)
    seed: int = 0
    difficulty: float | None = None
    scenario: str | None = None
    source: str | None = None
