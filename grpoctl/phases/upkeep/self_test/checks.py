"""What a check is and what comes of it. Both processes import this, so it imports nothing heavy."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

Status = Literal["ok", "problem", "dropped", "skipped"]


@dataclass(frozen=True)
class Check:
    """A call of `function`, given as MODULE:NAME, which counts as hanging after `seconds`."""

    name: str
    function: str
    arguments: Mapping[str, Any] = field(default_factory=dict)
    seconds: float = 180


@dataclass(frozen=True)
class Outcome:
    """`messages` are those that grpoctl logged meanwhile."""

    status: Status
    detail: str
    figures: dict[str, Any] = field(default_factory=dict)
    messages: list[str] = field(default_factory=list)
    traceback: str | None = None

    @property
    def failed(self) -> bool:
        return self.status in ("problem", "dropped")


class Skipped(Exception):
    """The check cannot be made here, for the reason given."""


class Dropped(Exception):
    """grpoctl gave up the fast path that was to be checked. Its messages say why."""


@dataclass(frozen=True)
class Shape:
    """The sizes of a Qwen3 model."""

    name: str
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int = 8
    head_dim: int = 128
    vocab_size: int = 151_936


@dataclass(frozen=True)
class Case:
    """A model as a check loads it. `dtype` is what a `quantised` one computes in."""

    device: str
    shape: Shape
    dtype: str
    quantised: bool = False

    @property
    def name(self) -> str:
        return f"{self.shape.name} {'4-bit' if self.quantised else self.dtype}"

    def tokens(self, on_a_gpu: int) -> int:
        """A length that suits the device."""
        return on_a_gpu // 8 if self.device == "cpu" else on_a_gpu


def gb(count: float) -> str:
    return f"{count / 1e9:.3g} GB"
