"""Laying settings over others, and setting aside those below that no longer apply."""

from ...core.layers import (
    Layer,
    within,
    without,
)
from ...core.source_entries import MIX
from ...inputs.code.plugins import find_env, parse_reward
from ...rollout.grading.success import carried_over

PICKS = ("rollout.policy", "rollout.split", "rollout.seeds", "rollout.task_ids", "rollout.max_tasks")
# Giving one of these sets the others aside, where they come from a layer below.
RIVALS = (
    ("train.steps", "train.num_train_epochs"),
    ("rollout.seeds", "rollout.task_ids"),
    ("model.name", "model.revision"),
    ("model.name", "rollout.policy"),
)


def merge(*layers: Layer) -> Layer:
    merged: Layer = {}
    for layer in layers:
        if merged.get("env.name") not in (None, layer.get("env.name", merged.get("env.name"))):
            merged = without(merged, "env", "data", "reward", "judge", "curriculum", *PICKS)  # They were for the other.
        if layer.get("env.name") == MIX:
            merged = without(merged, "data.path", "data.eval_path")
        if layer.get("env.name") or layer.get("data.path"):
            merged = without(merged, MIX)
        if layer.get("data.path") and "env.name" not in layer and not _reads_files(merged):
            merged = without(merged, "env", "reward", "judge", "curriculum", *PICKS)  # So that --data means `prompts`.
        if layer.get("reward.functions", merged.get("reward.functions")) != merged.get("reward.functions"):
            names = [f"reward.args.{parse_reward(spec).name}" for spec in layer["reward.functions"]]
            merged = without(merged, "reward.args") | within(merged, *names)
            if (rule := merged.get("reward.success")) and "reward.success" not in layer:
                before = merged.get("reward.functions", [])
                merged["reward.success"] = carried_over(rule, before, layer["reward.functions"])
        for rivals in RIVALS:
            if any(layer.get(key) not in (None, [], merged.get(key)) for key in rivals):
                merged = without(merged, *(key for key in rivals if key != "model.name"))
        merged |= layer
    return merged


def _reads_files(layer: Layer) -> bool:
    return "env.name" not in layer or (layer["env.name"] != MIX and find_env(layer["env.name"]).reads_data)
