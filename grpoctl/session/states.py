"""The file that training goes on from: tensors, and where the run stood."""

import json
import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path

from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor


@dataclass
class Position:
    """Where training stands after `step` of `steps`. With the optimiser's state, it is all that a resume needs."""

    step: int = 0
    steps: int = 0
    drawn: dict[str, int] = field(default_factory=dict)
    steps_without_signal: int = 0
    steps_at_the_top: int = 0
    lowest: float = math.inf
    highest: float = -math.inf
    ended: str | None = None
    failed_groups: int = 0
    sources: dict[str, "Position"] = field(default_factory=dict)

    def of(self, source: str | None) -> "Position":
        """The position that holds a source's `drawn`, `lowest`, `highest`, and its `failed_groups` in a row."""
        return self.sources.setdefault(source, Position()) if source else self


def write_state(file: Path, tensors: Mapping[str, Tensor], position: Position) -> None:
    on_cpu = {name: tensor.cpu().contiguous() for name, tensor in tensors.items()}
    save_file(on_cpu, file, metadata={"position": json.dumps(asdict(position))})


def read_position(file: Path) -> Position:
    with safe_open(file, "pt") as opened:
        stored = json.loads(opened.metadata()["position"])
    sources = {name: Position(**own) for name, own in stored.pop("sources", {}).items()}
    return Position(**stored, sources=sources)
