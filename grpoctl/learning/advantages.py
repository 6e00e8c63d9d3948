"""From rewards to advantages."""

import statistics
from collections.abc import Sequence

from ..core.episode import Episode

EPSILON = 1e-4  # As in TRL.


def has_signal(rewards: Sequence[float]) -> bool:
    """Whether the rewards differ by more than rounding. Scaling would blow rounding up into a gradient."""
    return max(rewards) - min(rewards) > 1e-9 * max(1.0, *map(abs, rewards))


def group_has_signal(group: Sequence[Episode]) -> bool:
    rewards = [episode.reward for episode in group if episode.reward is not None]
    return len(rewards) > 1 and has_signal(rewards)


def advantages(groups: Sequence[Sequence[float]], baseline: str, scale: str) -> list[list[float]]:
    """Each reward less its group's mean (GRPO, Shao et al. 2024) or the others' mean (RLOO, Ahmadian et al. 2024).

    Every group has at least two rewards. `scale` names whose standard deviation divides the result.
    """
    everything = [reward for group in groups for reward in group]
    batch_deviation = statistics.stdev(everything) if everything else 0.0
    result = []
    for group in groups:
        factor = len(group) / (len(group) - 1) if baseline == "leave_one_out" else 1.0
        if scale != "none":
            factor /= (statistics.stdev(group) if scale == "group" else batch_deviation) + EPSILON
        mean = statistics.fmean(group)
        result.append([(reward - mean) * factor for reward in group] if has_signal(group) else [0.0] * len(group))
    return result
