"""One source of a run's tasks, with its environment, rewards and limits. A plain run is a mixture of one."""

from collections.abc import Callable, Sequence
from functools import cached_property

from ..core.errors import UsageError
from ..core.images import names_in
from ..core.mixture import Name, key_of, shares, sources_of
from ..core.progress import log
from ..core.settings import RolloutSettings, Settings
from ..core.task import Split, Task
from ..rollout.api_policy import NO_PREFILL, ApiPolicy
from ..rollout.endpoint import Endpoint, api_model
from ..rollout.engine import Setup
from ..rollout.players import Script, find_script, model_for
from ..rollout.samplers.sampler import Sampler
from .data.picking import pick, picks_of
from .environment import Environment
from .probing import Prober
from .run_log import RunLog
from .success_names import check_success_name
from .weights import Weights


class TaskSource:
    """It takes and gives tasks as its environment made them. They are played as `task.of_source(name)`."""

    def __init__(
        self,
        name: Name,
        environment: Environment,
        run_log: RunLog,
        weights: Weights,
        endpoint: Callable[[str], Endpoint],
    ) -> None:
        self.name, self.share, self.environment = name, shares(run_log.settings)[name], environment
        self._run_log, self._weights, self._success_checked = run_log, weights, False
        # The endpoint and the teacher are found now, so that a mistake in either shows before any weights load.
        rollout, teacher = self.settings.rollout, self.settings.teacher.policy
        if script := None if run_log.run.kind == "rescore" else rollout.policy or teacher:
            _check_script(script, rollout)
        self._endpoint = endpoint(model) if (model := api_model(script)) else None
        self._teacher = self._script(teacher, rollout.temperature) if teacher else None

    @cached_property
    def settings(self) -> Settings:
        """As a run of this source alone would have them. For those that a run settles as it goes, ask its log."""
        return sources_of(self._run_log.settings)[self.name]

    def picked(self, split: Split, limit: int | None) -> list[Task] | None:
        """The tasks that --seeds or --task-ids pick, or else the first `limit`. None if the ids are all of others."""
        picks = picks_of(self._run_log.settings, self.name)
        return pick(self.environment.tasks(split), picks, limit) if picks else None

    def playable(self, split: Split, tasks: Sequence[Task]) -> list[Task]:
        """Give the tasks that can be played, and pin them: they must be the same ones whenever the run is resumed."""
        run_log, settings, what = self._run_log, self.settings, key_of(self.name, f"tasks:{split}")
        self.environment.require_reward()
        stored = what in run_log.run.provenance.get("pins", {})
        chat = None if settings.rollout.policy else self._weights.load_chat(self.name)
        tasks = self.environment.playable(tasks, chat, stored)
        if tasks and not self._success_checked and not run_log.episodes.count():
            check_success_name(settings, Prober(self.environment, settings, tasks[:1]).samples())
            self._success_checked = True
        if settings.env.has_tools:
            run_log.pin(key_of(self.name, "tools"), self.environment.tools())
        if images := sorted({name for task in tasks for name in names_in(task.data)}):
            run_log.pin(key_of(self.name, f"images:{split}"), images)
        run_log.pin(what, [(task.id, dict(task.data)) for task in tasks])
        return tasks

    def setup(self, sampler: Sampler | None, temperature: float) -> Setup:
        """How its episodes are played: by the model through `sampler` or, without one, by the run's script."""
        rollout, make_env = self.settings.rollout, self.environment.make_env
        if sampler is None:
            return Setup(make_env, self._script(rollout.policy or "", temperature), rollout, self._teacher)
        model = model_for(self._weights.load_chat(self.name), sampler, rollout, temperature)
        return Setup(make_env, model, rollout, self._teacher)

    def _script(self, name: str, temperature: float) -> Script:
        if self._endpoint:
            return ApiPolicy(self._endpoint, self.settings.rollout, temperature, not self.settings.rollout.policy)
        return find_script(name, self.environment.env_class)


def _check_script(name: str, settings: RolloutSettings) -> None:
    """Refuse, or say, what a policy or a teacher that gives only text cannot honour."""
    if settings.prefill and api_model(settings.policy):
        raise UsageError(f"{NO_PREFILL} Drop --prefill, or play with --model.")
    if settings.prefill:
        log.warning(f"{name} writes whole replies, so --prefill does not begin them.")
    if settings.chat_template_kwargs and settings.policy and not api_model(name):
        log.warning(f"{name} has no chat template, so --template-arg does not change what it sees.")
