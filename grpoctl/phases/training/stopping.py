"""Ending a GRPO run once there has long been nothing to learn."""

from collections.abc import Sequence
from dataclasses import dataclass

from ...core.episode import Episode, source_of
from ...core.mixture import by_source
from ...learning.advantages import group_has_signal
from ...session.states import Position
from ...session.successes import Successes

SOLVED_AFTER = 5


@dataclass(frozen=True)
class Stopping:
    """The first `steered` steps of a row without signal do not count: their tasks may be no fair sample.

    Nor does a row end the run before it has had `round` steps, in which every source is drawn.
    """

    patience: int
    successes: Successes
    steered: int = 0
    round: int = 1

    def watch(self, at: Position, groups: Sequence[Sequence[Episode]]) -> None:
        """Count a step's groups in `at`, and set `at.ended` if the run is solved or has stalled."""
        if at.ended:  # It has been given more steps since.
            at.ended, at.steps_without_signal, at.steps_at_the_top = None, 0, 0
        top = True
        for name, own in by_source(groups, source_of).items():
            episodes, seen = [episode for group in own for episode in group], at.of(name)
            rewards = [episode.reward for episode in episodes if episode.reward is not None]
            seen.lowest, seen.highest = min([seen.lowest, *rewards]), max([seen.highest, *rewards])
            top &= self.successes.of[name].at_the_top(episodes, seen.lowest, seen.highest)
        tied = not any(map(group_has_signal, groups))
        at.steps_without_signal = at.steps_without_signal + 1 if tied else 0
        at.steps_at_the_top = at.steps_at_the_top + 1 if top and at.steps_without_signal > self.steered else 0
        if at.steps_at_the_top >= max(min(SOLVED_AFTER, self.patience), self.round):
            at.ended = "solved"
        elif at.steps_without_signal >= max(self.patience, self.round) + self.steered:
            at.ended = "solved" if at.steps_at_the_top >= self.round else "stalled"
