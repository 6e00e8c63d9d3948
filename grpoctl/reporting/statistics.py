"""What a set of episodes adds up to. The methods are described in docs/statistics.md."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean

from ..core.episode import Episode
from ..core.errors import UsageError, unknown
from .differences import Difference, paired
from .intervals import Interval, mean_interval

__all__ = ["Difference", "Interval", "Summary", "mean_interval", "paired", "pass_at_k", "summarise", "task_means"]

Measure = Callable[[Episode], float | None]


@dataclass(frozen=True)
class Summary:
    """Means are over scored episodes and intervals over tasks; a figure that cannot be had is None.

    `success_rate_all` counts errors as failures. An episode that awaits its grade, or to which no reward applied,
    is among `episodes` but neither `scored` nor `errors`.
    """

    episodes: int
    tasks: int
    scored: int
    errors: int
    mean_reward: float | None
    ci_low: float | None
    ci_high: float | None
    success_rate: float | None
    success_rate_all: float | None
    success_low: float | None
    success_high: float | None
    parts: dict[str, float]
    outcomes: dict[str, int]
    mean_tokens: float | None


def summarise(episodes: Sequence[Episode]) -> Summary:
    scored = _scored(episodes)
    measures = _measures(scored)
    outcomes = Counter[str](episode.outcome for episode in episodes)
    reward, success = _estimate(scored, measures["reward"]), _estimate(scored, measures.get("success"))
    return Summary(
        episodes=len(episodes),
        tasks=len({episode.task.id for episode in episodes}),
        scored=len(scored),
        errors=outcomes["error"],
        mean_reward=reward.mean if reward else None,
        ci_low=reward.low if reward else None,
        ci_high=reward.high if reward else None,
        success_rate=success.mean if success else None,
        success_rate_all=_passes(scored) / (len(scored) + outcomes["error"]) if success else None,
        success_low=success.low if success else None,
        success_high=success.high if success else None,
        parts=_part_means(scored),
        outcomes=dict(outcomes.most_common()),
        mean_tokens=fmean(episode.reply_tokens for episode in scored) if "tokens" in measures else None,
    )


def task_means(episodes: Sequence[Episode], metric: str) -> dict[str, float]:
    """Each task's mean `reward`, `success`, `tokens`, `turns` or named part, over its scored episodes."""
    scored = _scored(episodes)
    if not scored:
        return {}
    measures = _measures(scored)
    if metric in measures:
        measure = measures[metric]
    elif metric in (parts := _part_means(scored)):
        measure = lambda episode: episode.parts.get(metric)  # noqa: E731
    elif metric in ("success", "tokens"):
        raise UsageError(f"These episodes record no {metric}. Choose from: {', '.join([*measures, *parts])}.")
    else:
        raise unknown("metric", metric, [*measures, *parts])
    return {task: fmean(values) for task, values in _by_task(scored, measure).items()}


def pass_at_k(episodes: Sequence[Episode], k: int) -> float | None:
    """The chance that one of k tries succeeds (Chen et al. 2021), over the tasks with k or more scored episodes."""
    if k < 1:
        raise UsageError(f"pass@k needs a k of 1 or more, not {k}.")
    scored = _scored(episodes)
    groups = _by_task(scored, _measures(scored).get("success")).values()
    chances = [1 - math.comb(group.count(0), k) / math.comb(len(group), k) for group in groups if len(group) >= k]
    return fmean(chances) if chances else None


def _scored(episodes: Iterable[Episode]) -> list[Episode]:
    return [e for e in episodes if e.graded and e.outcome != "error" and _finite(e.reward)]


def _finite(value: float | None) -> bool:
    return value is not None and math.isfinite(value)


def _passes(scored: Iterable[Episode]) -> int:
    return sum(bool(episode.success) for episode in scored)


def _turns(episode: Episode) -> int:
    """Scripted and remote policies leave no tokens, only messages."""
    replies = (message for message in episode.messages[episode.prompt_messages :] if message.role == "assistant")
    return len(episode.turns) or sum(1 for _ in replies)


def _measures(scored: Sequence[Episode]) -> dict[str, Measure]:
    """The built-in metrics that these episodes record."""
    measures: dict[str, Measure] = {"reward": lambda episode: episode.reward, "turns": _turns}
    if any(episode.success is not None for episode in scored):
        # An episode that was cut off may never have been told: leaving it out would flatter the policy.
        measures["success"] = lambda episode: float(bool(episode.success))
    if any(episode.turns for episode in scored):
        measures["tokens"] = lambda episode: episode.reply_tokens
    return measures


def _by_task(scored: Iterable[Episode], measure: Measure | None) -> dict[str, list[float]]:
    groups: dict[str, list[float]] = defaultdict(list)
    for episode in scored:
        if measure and (value := measure(episode)) is not None and math.isfinite(value):
            groups[episode.task.id].append(value)
    return groups


def _estimate(scored: Iterable[Episode], measure: Measure | None) -> Interval | None:
    groups = _by_task(scored, measure).values()
    return mean_interval([fmean(group) for group in groups], [len(group) for group in groups]) if groups else None


def _part_means(scored: Iterable[Episode]) -> dict[str, float]:
    values: dict[str, list[float]] = defaultdict(list)
    for episode in scored:
        for name, value in episode.parts.items():
            if _finite(value):
                values[name].append(value)
    return {name: fmean(values[name]) for name in sorted(values)}
