"""A rescore's settings: those under which its source was played, with another way of grading."""

from collections.abc import Mapping
from typing import Any

from ..core.errors import UsageError
from ..core.layers import Layer, build, changed, flatten, within, without
from ..core.settings import Settings
from ..inputs.code.plugins import parse_reward
from ..registry.runs import TRAINING_KINDS, Run
from ..rollout.grading.judge import SCORE
from ..rollout.grading.success import carried_over
from ..session.settings.configuration import absolute_reward
from ..session.settings.remote import settled_judge

GRADING = (
    *("reward.functions", "reward.args", "reward.timeout", "reward.workers", "reward.success"),
    *("judge", "api", "sandbox", "rollout.retries"),
)


def rescore_settings(source: Run, asked: Mapping[str, Any]) -> Settings:
    """Lay `asked` over the source's settings. Naming a reward or a judge sets aside both of the source's."""
    given = flatten(asked)
    if others := without(given, *GRADING, "run.report_to"):
        raise UsageError(f"rescore plays nothing, so it cannot change {min(others)}. It takes: {', '.join(GRADING)}.")
    kept = without(flatten(source.given_settings), "teacher", "ray", "reward.shuffle", "run.report_to")
    specs = build(given).reward.functions
    if "reward.functions" in given or given.get("judge.model"):
        arguments = within(kept, *(f"reward.args.{parse_reward(spec).name}" for spec in specs))
        kept = without(kept, "reward.functions", "reward.args", "judge") | arguments
        given["reward.functions"] = list(map(absolute_reward, specs))
        if kept.get("reward.success") and "reward.success" not in given:
            before = _graders(flatten(source.settings))
            kept["reward.success"] = carried_over(kept["reward.success"], before, _graders(given))
    settings = build(kept | given | {"model.device": "cpu"} | _weights(source))
    return changed(settings, settled_judge(settings))


def _graders(layer: Layer) -> list[str]:
    return [*layer["reward.functions"], *([SCORE] if layer.get("judge.model") else [])]


def _weights(source: Run) -> Layer:
    """Name the source's weights, so that the rescore means the same ones as a REF."""
    if source.kind not in TRAINING_KINDS:
        return {}
    return {"model.adapter": f"{source.name}@{source.result['checkpoint']}" if source.result else source.name}
