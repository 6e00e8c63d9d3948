"""Ending a GRPO run once there has long been nothing to learn."""

from collections.abc import Sequence
from dataclasses import dataclass

from ...core.episode import Episode
from ...learning.advantages import group_has_signal
from ...session.states import Position
from ...session.successes import Successes

SOLVED_AFTER = 5


@dataclass(frozen=True)
class Stopping:
    """The first `steered` steps of a row without signal do not count: their tasks may be no fair sample."""

    patience: int
    successes: Successes
    steered: int = 0

    def watch(self, at: Position, groups: Sequence[Sequence[Episode]]) -> None:
        """Count a step's groups in `at`, and set `at.ended` if the run is solved or has stalled."""
        if at.ended:  # It has been given more steps since.
            at.ended, at.steps_without_signal, at.steps_at_the_top = None, 0, 0
        episodes = [episode for group in groups for episode in group]
        rewards = [episode.reward for episode in episodes if episode.reward is not None]
        at.lowest, at.highest = min([at.lowest, *rewards]), max([at.highest, *rewards])
        top = self.successes.at_the_top(episodes, at.lowest, at.highest)
        tied = not any(map(group_has_signal, groups))
        at.steps_without_signal = at.steps_without_signal + 1 if tied else 0
        at.steps_at_the_top = at.steps_at_the_top + 1 if top and at.steps_without_signal > self.steered else 0
        if at.steps_at_the_top >= min(SOLVED_AFTER, self.patience):
            at.ended = "solved"
        elif at.steps_without_signal >= self.patience + self.steered:
            at.ended = "solved" if top else "stalled"
