"""From what each reward function gave an episode to its reward and its success."""

import math
from collections.abc import Sequence
from dataclasses import replace

from ...core.episode import Episode
from ...inputs.code.plugins import RewardSpec
from .call import Score


def with_scores(episode: Episode, specs: Sequence[RewardSpec], scores: Sequence[Score]) -> Episode:
    values = [(spec, score.value) for spec, score in zip(specs, scores, strict=True) if score.value is not None]
    reward = episode.reward
    if values:
        reward = (reward or 0.0) + sum(spec.weight * value for spec, value in values)
    errors = [score.error for score in scores if score.error]
    if reward is not None and not math.isfinite(reward):
        errors.append(f"The weighted rewards add up to {reward}.")
    if errors:
        return replace(episode, outcome="error", reward=None, success=None, error="\n".join(errors), graded=True)
    passed = [value >= 1 for spec, value in values if spec.weight > 0]
    metrics = {name: value for score in scores for name, value in score.metrics.items()}
    return replace(
        episode,
        reward=reward,
        parts={**metrics, **episode.parts, **{spec.name: value for spec, value in values}},
        success=all(passed) if episode.success is None and passed else episode.success,
        info={**episode.info, **{name: value for score in scores for name, value in score.extras.items()}},
        graded=True,
    )
