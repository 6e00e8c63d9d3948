"""Playing a run's groups, with the model, a script or a model at an endpoint."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing

from ..core.episode import Episode
from ..core.errors import RunError, UsageError
from ..core.progress import log
from ..core.settings import RolloutSettings
from ..core.task import Split, Task
from ..rollout.api_policy import NO_PREFILL, ApiPolicy
from ..rollout.endpoint import Endpoint, api_model
from ..rollout.engine import Engine
from ..rollout.passes import Group, Pass
from ..rollout.players import Model, Script, find_script, model_for
from .environment import Environment
from .probing import Prober
from .run_log import RunLog
from .success_names import check_success_name
from .successes import Successes
from .weights import Weights

HOPELESS_AFTER = 64


class Rollouts:
    def __init__(self, run_log: RunLog, environment: Environment, weights: Weights, held: ExitStack) -> None:
        self._run_log, self._environment, self._weights = run_log, environment, weights
        self.successes, self._success_checked = Successes(run_log, environment.rewardless), False
        # The endpoint and the teacher are found now, so that a mistake in either shows before any weights load.
        settings, teacher = run_log.settings, run_log.settings.teacher.policy
        if script := None if run_log.run.kind == "rescore" else settings.rollout.policy or teacher:
            _check_script(script, settings.rollout)
        model = api_model(script)
        self._endpoint = held.enter_context(closing(Endpoint(model, settings.api))) if model else None
        self._teacher = self._script(teacher, settings.rollout.temperature) if teacher else None

    def playable(self, split: Split, tasks: Sequence[Task]) -> list[Task]:
        """Give the tasks that can be played, and pin them: they must be the same ones whenever the run is resumed."""
        run_log, settings, what = self._run_log, self._run_log.settings, f"tasks:{split}"
        self._environment.require_reward()
        stored = what in run_log.run.provenance.get("pins", {})
        chat = None if settings.rollout.policy else self._weights.load_chat()
        tasks = self._environment.playable(tasks, chat, stored)
        if tasks and not self._success_checked and not run_log.episodes.count():
            check_success_name(settings, Prober(self._environment, settings, tasks[:1]).samples())
            self._success_checked = True
        if settings.env.has_tools:
            run_log.pin("tools", self._environment.tools())
        run_log.pin(what, [(task.id, dict(task.data)) for task in tasks])
        return tasks

    def play(
        self, groups: Sequence[Group], step: int, split: Split, temperature: float, stage: str, must_score: bool = True
    ) -> Iterator[list[Episode]]:
        """Yield each group, stored and graded, as it ends. What the registry already has is not played again."""
        run_log, environment = self._run_log, self._environment
        player, settings = self._player(temperature), run_log.settings
        engine = Engine(environment.make_env, player, settings.rollout, settings.run.seed, self._teacher)
        count = ScoreCount(run_log, stage, sum(len(group.samples) for group in groups), environment.rewardless)
        grading = environment.grading(settings.train.steps, run_log.run.provenance.get("steps_per_epoch"))
        with closing(Pass(run_log.episodes, step, split, grading).run(groups, engine)) as ended:
            for group in self.successes.settled(ended):
                count.add(group, with_teacher=False)
                if must_score and count.done >= HOPELESS_AFTER:
                    count.require_a_score()
                yield group
        if must_score:
            count.require_a_score()

    def _script(self, name: str, temperature: float) -> Script:
        if self._endpoint:
            settings = self._run_log.settings.rollout
            return ApiPolicy(self._endpoint, settings, temperature, not settings.policy)
        return find_script(name, self._environment.env_class)

    def _player(self, temperature: float) -> Model | Script:
        settings = self._run_log.settings.rollout
        if settings.policy:
            return self._script(settings.policy, temperature)
        return model_for(self._weights.load_chat(), self._weights.open_sampler(), settings, temperature)


class ScoreCount:
    """Reports a stage's progress, and fails the run on errors with no score (if `rewardless`, with nothing else)."""

    def __init__(self, run_log: RunLog, stage: str, total: int, rewardless: bool = False) -> None:
        self._run_log, self._stage, self._total, self._rewardless = run_log, stage, total, rewardless
        self.done, self._scored, self._failure = 0, False, ""
        run_log.report(stage, 0, total)

    def add(self, group: Sequence[Episode], with_teacher: bool) -> None:
        self.done += len(group)
        self._scored |= any(e.reward is not None and (with_teacher or not e.teacher) for e in group)
        self._scored |= self._rewardless and any(episode.unscored for episode in group)
        self._failure = next((episode.error for episode in group if episode.error), self._failure)
        self._run_log.report(self._stage, self.done, self._total)

    def require_a_score(self) -> None:
        if self._failure and not self._scored:
            raise RunError(
                f"None of {self.done} episodes could be scored: {self._failure.strip().splitlines()[-1]}\n"
                f"For the traceback: grpoctl show {self._run_log.name} --errors"
            )


def _check_script(name: str, settings: RolloutSettings) -> None:
    """Refuse, or say, what a policy or a teacher that gives only text cannot honour."""
    if settings.prefill and api_model(settings.policy):
        raise UsageError(f"{NO_PREFILL} Drop --prefill, or play with --model.")
    if settings.prefill:
        log.warning(f"{name} writes whole replies, so --prefill does not begin them.")
    if settings.chat_template_kwargs and settings.policy and not api_model(name):
        log.warning(f"{name} has no chat template, so --template-arg does not change what it sees.")
