"""Playing a run's groups, those of all its sources together, with the model, a script or a model at an endpoint."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import closing

from ..core.episode import Episode
from ..core.errors import RunError
from ..core.mixture import Name, about_source
from ..core.task import Split
from ..rollout.engine import Engine
from ..rollout.passes import Group, Pass
from .run_log import RunLog
from .successes import Successes
from .task_source import TaskSource
from .weights import Weights

HOPELESS_AFTER = 64


class Rollouts:
    def __init__(self, run_log: RunLog, sources: Sequence[TaskSource], weights: Weights) -> None:
        self._run_log, self._sources, self._weights = run_log, sources, weights
        self.successes = Successes(run_log, {source.name: source.environment.rewardless for source in sources})

    def play(
        self,
        groups: Sequence[Group],
        step: int,
        split: Split,
        temperature: float,
        stage: str,
        may_fail: Collection[Name] = (),
    ) -> Iterator[list[Episode]]:
        """Yield each group, stored and graded, as it ends. What the registry already has is not played again.

        A source that meets errors and gets no score fails the run, unless it is among `may_fail`.
        """
        run_log, settings = self._run_log, self._run_log.settings
        sampler = None if settings.rollout.policy else self._weights.open_sampler()
        engine = Engine(
            {source.name: source.setup(sampler, temperature) for source in self._sources}, settings.run.seed
        )
        count = ScoreCount(run_log, stage, sum(len(group.samples) for group in groups), self.successes.rewardless)
        steps = settings.train.steps, run_log.run.provenance.get("steps_per_epoch")
        gradings = {source.name: source.environment.grading(*steps) for source in self._sources}
        with closing(Pass(run_log.episodes, step, split, gradings).run(groups, engine)) as ended:
            for group in self.successes.settled(ended):
                count.add(group, with_teacher=False)
                count.require_a_score(HOPELESS_AFTER, may_fail)
                yield group
        count.require_a_score(0, may_fail)


class ScoreCount:
    """Reports a stage's progress, and fails the run on errors with no score (if `rewardless`, with nothing else)."""

    def __init__(self, run_log: RunLog, stage: str, total: int, rewardless: Collection[Name] = ()) -> None:
        self._run_log, self._stage, self._total, self._rewardless = run_log, stage, total, rewardless
        self._done, self._scored = Counter[Name](), set[Name]()
        self._failures: dict[Name, str] = {}
        run_log.report(stage, 0, total)

    def add(self, group: Sequence[Episode], with_teacher: bool) -> None:
        name = group[0].task.source_name
        self._done[name] += len(group)
        scored = any(e.reward is not None and (with_teacher or not e.teacher) for e in group)
        if scored or (name in self._rewardless and any(episode.unscored for episode in group)):
            self._scored.add(name)
        if failure := next((episode.error for episode in group if episode.error), None):
            self._failures[name] = failure
        self._run_log.report(self._stage, self._done.total(), self._total)

    def require_a_score(self, after: int = 0, may_fail: Collection[Name] = ()) -> None:
        """Of each source that has had `after` episodes or more."""
        for name, failure in self._failures.items():
            if name not in self._scored and name not in may_fail and (done := self._done[name]) >= after:
                raise RunError(
                    about_source(name, f"None of {done} episodes could be scored: {failure.strip().splitlines()[-1]}\n")
                    + f"For the traceback: grpoctl show {self._run_log.name} --errors"
                )
