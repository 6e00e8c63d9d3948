"""A second adapter on a base that is already loaded, with no second copy of its weights."""

import copy
import json
from pathlib import Path
from typing import Any

from peft import load_peft_weights

from .cpu.linears import unfuse
from .policy import Policy
from .prefix.layers import switch_back
from .snapshot import frozen_parts


def bare_copy(policy: Policy) -> Any:
    """The base of a policy with a LoRA, as `load_weights` gives it. The modules are new, and the weights are shared."""
    wrapped = copy.deepcopy(policy.peft, frozen_parts(policy.network.model))
    unfuse(wrapped)
    model = wrapped.unload()
    switch_back(model)  # The next `Network` proves its own trees.
    return model


def leaves_base_alone(folder: Path | None) -> bool:
    """Whether loading these weights changes none of the base's, as saved biases and embeddings do, and PiSSA."""
    if folder is None:
        return True
    if not (file := folder / "adapter_config.json").exists():
        return False
    config = json.loads(file.read_text(encoding="utf-8-sig"))
    plain = config.get("init_lora_weights", True) in (True, False, "gaussian") and not config.get("layer_replication")
    return plain and all(".lora_" in key for key in load_peft_weights(str(folder), device="cpu"))
