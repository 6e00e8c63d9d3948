"""The file that training goes on from: tensors, and where the run stood."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor


def write_state(file: Path, tensors: Mapping[str, Tensor], position: Mapping[str, Any]) -> None:
    on_cpu = {name: tensor.cpu().contiguous() for name, tensor in tensors.items()}
    save_file(on_cpu, file, metadata={"position": json.dumps(position)})


def read_state(file: Path) -> dict[str, Tensor]:
    return load_file(file)


def read_position(file: Path) -> dict[str, Any]:
    with safe_open(file, "pt") as opened:
        return dict(json.loads(opened.metadata()["position"]))
