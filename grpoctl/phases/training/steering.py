"""`--curriculum history` in a run: which groups it steers, and by what."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import asdict

from ...core.episode import Episode
from ...core.seeds import derive_seed
from ...core.task import Task
from ...learning.advantages import group_has_signal
from ...learning.history import History, revisits, spreads
from ...registry.grades import group_rewards
from ...reporting.statistics import summarise
from ...session.run_log import RunLog
from ...session.states import Position
from ..evaluation import as_metrics
from .earlier_collects import collected_spreads

DOUBT = 8  # After this many tied groups in a row, all draws are uniform until one has signal.


class Steering:
    """Draws tasks by earlier collects and the run's earlier steps, each of which it reads once.

    It reads them from the registry, so that a resume sees what the unbroken run saw. The first `foreign` groups were
    played by another policy, and are not read.
    """

    def __init__(self, run_log: RunLog, tasks: Sequence[Task], foreign: int) -> None:
        self._run_log, self._settings, size = run_log, run_log.settings, run_log.settings.train.groups_per_step
        self._history = History(tasks, self._settings.rollout.num_generations, self._settings.curriculum.half_life)
        self._history.add(collected_spreads(run_log, tasks), trained=False)
        self._task_count, self._read = len(tasks), math.ceil(foreign / size)
        self._played: set[str] = set()
        self.tied_steps = math.ceil(DOUBT / size)
        """How many steps of a row without signal may have been steered."""

    def draw(self, at: Position, index: int, taken: Iterable[str]) -> Task | None:
        """The task of the step's group `index`, or None where that is to be drawn uniformly."""
        if self._is_revisit(at, index) or not self._steers(at):
            return None
        return self._history.draw(derive_seed(self._settings.run.seed, "history", at.step, index), taken)

    def metrics(self, at: Position, played: Sequence[Sequence[Episode]]) -> dict[str, float]:
        """The run's coverage, and the figures of the groups that were drawn uniformly, which have no bias."""
        steers, first = self._steers(at), played[: self._settings.train.groups_per_step]
        unseen = {group[0].task.id for group in played} - self._played
        uniform = [group for group in first if not steers or self._is_revisit(at, group[0].group)]
        own = [episode for group in uniform for episode in group if not episode.teacher]
        figures = as_metrics(asdict(summarise(own))) if own else {}
        return {
            "coverage": (len(self._played) + len(unseen)) / self._task_count,
            "uniform/groups": len(uniform),
            "uniform/groups_with_signal": sum(map(group_has_signal, uniform)),
            **{f"uniform/{name}": figures[name] for name in ("reward", "success", "reply_tokens") if name in figures},
        }

    def _is_revisit(self, at: Position, index: int) -> bool:
        size = self._settings.train.groups_per_step
        return index < size and revisits((at.step - 1) * size + index, self._settings.curriculum.uniform_share)

    def _steers(self, at: Position) -> bool:
        while self._read < at.step - 1:
            self._read += 1
            groups = list(group_rewards(self._run_log.home, self._run_log.name, self._read, "train"))
            self._history.add(spreads(groups))
            self._played.update(task_id for task_id, _ in groups)
        return at.steps_without_signal < self.tied_steps and self._history.knows_signal
