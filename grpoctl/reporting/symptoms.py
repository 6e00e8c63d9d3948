"""What a diagnosis looks at: a run's metrics at its start, middle and end, and a sample of its episodes."""

import math
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from ..core.episode import Episode
from ..core.mixture import RUN_WIDE

WINDOW = 10
TREND_STEPS = 6
"""A trend needs this many steps."""
SOLVED = 0.75


@dataclass(frozen=True)
class Trend:
    early: float
    middle: float
    recent: float


def windows(steps: Sequence[int]) -> tuple[Sequence[int], Sequence[int], Sequence[int]]:
    """The first, middle and last third of the steps, each of at most `WINDOW`."""
    size = min(WINDOW, math.ceil(len(steps) / 3))
    middle = (len(steps) - size) // 2
    return steps[:size], steps[middle : middle + size], steps[len(steps) - size :]


@dataclass(frozen=True)
class Symptoms:
    """A run's metrics and a sample of its episodes. `steps` are the GRPO steps taken.

    `early` and `recent` are from their first and last window. Without steps, `recent` is from the last pass.
    `checkpoints` are the steps of those that are still stored. With `source`, all is of that one of a mixture,
    which has the settings of `own_sections` to itself.
    """

    kind: str
    live: bool
    settings: Mapping[str, Any]
    metrics: Mapping[str, Mapping[int, float]]
    steps: Sequence[int] = ()
    early: Sequence[Episode] = ()
    recent: Sequence[Episode] = ()
    checkpoints: Sequence[int] = ()
    name: str = "RUN"
    source: str | None = None
    own_sections: Container[str] = ()

    def key(self, setting: str) -> str:
        """A setting as `--set` takes it."""
        own = setting.partition(".")[0] in self.own_sections and setting not in RUN_WIDE
        return f"mix.{self.source}.{setting}" if own else setting

    def setting(self, key: str) -> Any:
        section, name = key.split(".")
        return self.settings.get(section, {}).get(name)

    def mean(self, name: str, steps: Sequence[int]) -> float | None:
        series = self.metrics.get(name, {})
        values = [series[step] for step in steps if step in series]
        return fmean(values) if values else None

    def trend(self, name: str, average: Callable[[list[float]], float] = fmean) -> Trend | None:
        """A metric's trend over the steps that have it, since one that computed no tokens has no KL."""
        series = self.metrics.get(name, {})
        steps = [step for step in self.steps if step in series]
        if len(steps) < TREND_STEPS:
            return None
        return Trend(*(average([series[step] for step in window]) for window in windows(steps)))

    def unbiased(self, name: str) -> str:
        """The metric that speaks for all tasks. `--curriculum history` favours those that are solved half the time."""
        return f"uniform/{name}" if self.steered else name

    @property
    def steered(self) -> bool:
        return "uniform/groups" in self.metrics

    @property
    def warming_up(self) -> bool:
        """Whether live training is in its first steps, which show the faults that it is there to cure."""
        return self.kind == "train" and self.live and len(self.steps) < TREND_STEPS

    @property
    def distill_share(self) -> float:
        return float(self.setting("distill.weight")) if self.setting("distill.source") else 0.0

    @property
    def reward_range(self) -> tuple[float, float]:
        rewards = [episode.reward for episode in (*self.early, *self.recent) if episode.reward is not None]
        return min(rewards, default=0.0), max(rewards, default=0.0)

    @property
    def solved(self) -> bool:
        """Whether most recent episodes succeed or, without a notion of success, are near the top of the range seen."""
        if any(episode.unscored for episode in self.recent):
            return False
        (success, reward), (lowest, highest) = self._recent_means(), self.reward_range
        if success is not None:
            return success >= SOLVED
        return reward is not None and lowest < highest and reward >= lowest + SOLVED * (highest - lowest)

    def _recent_means(self) -> tuple[float | None, float | None]:
        """The recent success and reward, where there is one."""
        if self.steered:
            steps = windows(sorted(self.metrics.get("uniform/reward", ())))[2]
            return self.mean("uniform/success", steps), self.mean("uniform/reward", steps)
        scored = [episode for episode in self.recent if episode.reward is not None]
        defined = any(episode.success is not None for episode in scored)
        success = fmean(bool(episode.success) for episode in scored) if defined else None
        return success, fmean(episode.reward or 0.0 for episode in scored) if scored else None
