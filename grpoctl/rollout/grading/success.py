"""What counts as success: the user's `--success`, else the environment's word, else every function giving 1."""

import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

from ...core.episode import LOWEST, Episode
from ...core.errors import UsageError
from ...core.settings import RewardSettings
from ...inputs.code.plugins import RewardSpec, is_users, parse_reward


@dataclass(frozen=True)
class Threshold:
    """A rule `NAME>=X`. `name` is `reward` or a part, and each function's value is a part."""

    name: str
    least: float

    @classmethod
    def parse(cls, text: str) -> Self:
        name, _, bound = text.partition(">=")
        try:
            least = float(bound)
        except ValueError:
            least = math.nan
        if not (name.strip() and math.isfinite(least)):
            raise UsageError(
                f"--success {text!r} is not NAME>=X, where NAME is a reward function, a part or `reward`. "
                "Quote it for the shell: --success 'reward>=1'"
            )
        return cls(name.strip(), least)

    def __str__(self) -> str:
        return f"{self.name}>={self.least:.12g}"

    def applied(self, episode: Episode) -> Episode:
        """The episode with its success set. Without that part it is None, a failure beside those that have one."""
        value = episode.reward if self.name == "reward" else episode.parts.get(self.name)
        if episode.reward is None or value is None:
            return replace(episode, success=None)
        reached = value >= self.least or math.isclose(value, self.least)
        return replace(episode, success=reached and LOWEST not in episode.info)


def carried_over(rule: str, before: Sequence[str], after: Sequence[str]) -> str | None:
    """The rule, once other functions are named. None if it may be about the old total, or what has now gone."""
    old, new = ({parse_reward(spec).name for spec in specs} for specs in (before, after))
    name = Threshold.parse(rule).name  # If it is no function's, it may be a part that a function reported.
    if not before or list(before) == list(after) or (name != "reward" and (name in new or old <= new)):
        return rule
    warnings.warn(f"The rule for success, {rule}, was for other rewards. To keep it, give --success.", stacklevel=1)
    return None


def paying(settings: RewardSettings) -> list[RewardSpec]:
    """The functions that are no penalties."""
    return [spec for spec in map(parse_reward, settings.functions) if spec.weight > 0]


def all_gave_one(specs: Sequence[RewardSpec], episode: Episode) -> bool:
    return all(episode.parts.get(spec.name, 1) >= 1 for spec in specs)


def one_is_the_top(specs: Sequence[RewardSpec], played: Episode, graded: Episode) -> bool:
    """Whether this episode leaves it credible that success is every function giving 1.

    It does not where the environment has a say, or on another scale than 0 to 1. Among several functions, a user's
    must also pass or fail: its 0.5 may be its top, and its None a wrong answer.
    """
    if graded.reward is None:
        return True
    if played.reward or played.success is not None:
        return False
    values = [(spec, graded.parts.get(spec.name)) for spec in specs]
    return all(
        value in (0, 1) if len(specs) > 1 and is_users(spec.target) else 0 <= (value or 0) <= 1 + 1e-9
        for spec, value in values
    )
