"""What a set of episodes adds up to. The methods are described in docs/results.md."""

import math
import re
from array import array
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from statistics import fmean

from ..core.episode import Episode
from ..core.errors import UsageError, unknown
from ..core.messages import QUOTED
from .intervals import Interval, mean_interval

Measure = Callable[[Episode], float | None]


@dataclass(frozen=True)
class Summary:
    """A policy's figures. Means are over scored episodes and intervals over tasks; one that cannot be had is None.

    `unscored` episodes have neither a reward nor an error, and `success_rate_all` counts both kinds as failures.
    An episode that awaits its grade is only among `episodes`.
    """

    episodes: int
    tasks: int
    scored: int
    errors: int
    unscored: int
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


class Tally:
    """Adds episodes up a task at a time, keeping a few numbers for each. The order of the tasks changes nothing."""

    def __init__(self, tasks: Iterable[Sequence[Episode]] = ()) -> None:
        self._tasks, self._unscored, self._outcomes = 0, 0, Counter[str]()
        self._sizes, self._rewards, self._passes = array("d"), array("d"), array("d")
        self._parts: dict[str, array[float]] = defaultdict(lambda: array("d"))
        self._reports = Counter[str]()
        self._tokens, self._recorded = 0, set[str]()
        for episodes in tasks:
            self.add(episodes)

    def add(self, episodes: Sequence[Episode]) -> None:
        """Add all the episodes of one task."""
        self._tasks += 1
        self._outcomes.update(episode.outcome for episode in episodes)
        self._unscored += sum(episode.unscored for episode in episodes)
        if not (scored := _scored(episodes)):
            return
        self._sizes.append(len(scored))
        self._rewards.append(math.fsum(episode.reward or 0.0 for episode in scored))
        self._passes.append(sum(bool(episode.success) for episode in scored))
        self._tokens += sum(episode.reply_tokens for episode in scored)
        self._recorded.update(_measures(scored))
        for name, values in _part_values(scored).items():
            self._parts[name].append(math.fsum(values))
            self._reports[name] += len(values)

    def summary(self) -> Summary:
        scored, errors = int(sum(self._sizes)), self._outcomes["error"]
        reward = self._estimate(self._rewards) if scored else None
        success = self._estimate(self._passes) if "success" in self._recorded else None
        return Summary(
            episodes=self._outcomes.total(),
            tasks=self._tasks,
            scored=scored,
            errors=errors,
            unscored=self._unscored,
            mean_reward=reward.mean if reward else None,
            ci_low=reward.low if reward else None,
            ci_high=reward.high if reward else None,
            success_rate=success.mean if success else None,
            success_rate_all=sum(self._passes) / (scored + errors + self._unscored) if success else None,
            success_low=success.low if success else None,
            success_high=success.high if success else None,
            parts={name: math.fsum(self._parts[name]) / self._reports[name] for name in sorted(self._parts)},
            outcomes=dict(sorted(self._outcomes.items(), key=lambda item: (-item[1], item[0]))),
            mean_tokens=self._tokens / scored if "tokens" in self._recorded else None,
        )

    def _estimate(self, totals: Sequence[float]) -> Interval:
        tasks = sorted((total / size, size) for total, size in zip(totals, self._sizes, strict=True))
        return mean_interval([mean for mean, _ in tasks], [size for _, size in tasks])


def summarise(episodes: Iterable[Episode]) -> Summary:
    tasks: dict[str, list[Episode]] = defaultdict(list)
    for episode in episodes:
        tasks[episode.task.id].append(episode)
    return Tally(tasks.values()).summary()


def paired_means(a: Sequence[Episode], b: Sequence[Episode], metric: str) -> tuple[dict[str, float], dict[str, float]]:
    """Each side's task means, for a comparison.

    Left out, an unscored episode would flatter a policy whose wrong answers get None. So it counts as a failure, with
    0 for the reward and each part, or the lowest on either side if that is less.
    """
    scored = _scored([*a, *b])
    reward = min([0.0, *(episode.reward or 0.0 for episode in scored)])
    parts = {name: min(0.0, *values) for name, values in _part_values(scored).items()}
    first, second = (
        task_means([replace(e, reward=reward, parts=parts, success=None) if e.unscored else e for e in side], metric)
        for side in (a, b)
    )
    return first, second


def task_means(episodes: Sequence[Episode], metric: str) -> dict[str, float]:
    """Each task's mean `reward`, `success`, `tokens`, `turns` or named part over its scored episodes, or `pass@K`."""
    scored = _scored(episodes)
    if not scored:
        return {}
    measures = _measures(scored)
    if metric in measures:
        measure = measures[metric]
    elif metric in (parts := sorted(_part_values(scored))):
        measure = lambda episode: episode.parts.get(metric)  # noqa: E731
    elif (k := re.fullmatch(r"pass@([1-9]\d{0,8})", metric)) and "success" in measures:
        if not (chances := pass_chances(scored, int(k[1]))):
            raise UsageError(f"{metric} needs {k[1]} scored episodes of a task. Play with --num-generations {k[1]}.")
        return chances
    elif k or metric in ("success", "tokens"):
        missing = "success" if k else metric
        cure = " To define success: grpoctl rescore RUN --success 'NAME>=X'" if missing == "success" else ""
        raise UsageError(f"These episodes record no {missing}. Choose from: {', '.join([*measures, *parts])}.{cure}")
    else:
        raise unknown("metric", metric, [*measures, *parts])
    return {task: fmean(values) for task, values in _by_task(scored, measure).items()}


def pass_chances(episodes: Sequence[Episode], k: int) -> dict[str, float]:
    """Each task's pass@k (Chen et al. 2021), if it has k tries. An unscored episode is a failed try, an error none."""
    if k < 1:
        raise UsageError(f"pass@k needs a k of 1 or more, not {k}.")
    scored = _scored(episodes)
    tries = _by_task([*scored, *(e for e in episodes if e.unscored)], _measures(scored).get("success")).items()
    return {task: 1 - math.comb(won.count(0), k) / math.comb(len(won), k) for task, won in tries if len(won) >= k}


def _scored(episodes: Iterable[Episode]) -> list[Episode]:
    return [e for e in episodes if e.graded and e.outcome != "error" and _finite(e.reward)]


def _finite(value: float | None) -> bool:
    return value is not None and math.isfinite(value)


def _turns(episode: Episode) -> int:
    """Count an episode's turns. Scripted and remote policies leave no tokens, only messages."""
    replies = (message for message in episode.messages[episode.prompt_messages :] if message.role == "assistant")
    return len(episode.turns) or sum(QUOTED not in message.extra for message in replies)


def _measures(scored: Sequence[Episode]) -> dict[str, Measure]:
    """The built-in metrics that these episodes record."""
    measures: dict[str, Measure] = {"reward": lambda episode: episode.reward, "turns": _turns}
    if any(episode.success is not None for episode in scored):
        # An episode that was cut off may never have been told: leaving it out would flatter the policy.
        measures["success"] = lambda episode: float(bool(episode.success) and not episode.unscored)
    if any(episode.turns for episode in scored):
        measures["tokens"] = lambda episode: episode.reply_tokens
    return measures


def _by_task(scored: Iterable[Episode], measure: Measure | None) -> dict[str, list[float]]:
    groups: dict[str, list[float]] = defaultdict(list)
    for episode in scored:
        if measure and (value := measure(episode)) is not None and math.isfinite(value):
            groups[episode.task.id].append(value)
    return groups


def _part_values(scored: Iterable[Episode]) -> dict[str, list[float]]:
    values: dict[str, list[float]] = defaultdict(list)
    for episode in scored:
        for name, value in episode.parts.items():
            if _finite(value):
                values[name].append(value)
    return values
