"""A process's work on one run, whether it begins the run or resumes it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..core.episode import Episode
from ..core.errors import RunError, UsageError
from ..core.layers import Layer, build, changed, flatten
from ..core.progress import OnProgress, Progress, log
from ..core.scrubbing import scrubbed
from ..core.seeds import content_id
from ..core.settings import RolloutSettings
from ..core.task import Split, Task
from ..registry.episodes import EpisodeStore
from ..registry.home import Home
from ..registry.metrics import has_metric, record_metrics
from ..registry.runs import Run, update_run
from ..reporting.trackers import Trackers
from ..rollout.api_policy import NO_PREFILL, ApiPolicy
from ..rollout.endpoint import Endpoint, api_model
from ..rollout.engine import Engine
from ..rollout.passes import Grading, Group, Pass
from ..rollout.players import Model, Script, find_script
from ..rollout.samplers.sampler import Decoding, Sampler
from .environment import World
from .launch import launched
from .origins.provenance import refuse_changes
from .origins.references import Reference
from .probing import Prober
from .settings.sampling import local_sampler, server_sampler
from .settings.secrets import with_secrets
from .success_names import check_success_name
from .successes import Successes
from .tokens import base_of

if TYPE_CHECKING:
    from ..models.base import Base
    from ..models.policy import Policy
    from ..rollout.chat import Chat
    from .replica import Replica

Result = dict[str, Any]
Work = Callable[["Session"], Result]

HOPELESS_AFTER = 64


def open_chat(base: "Base", settings: RolloutSettings) -> "Chat":
    from ..rollout.chat import Chat

    max_context = settings.max_context or base.context_limit
    if max_context > base.context_limit:
        raise UsageError(f"rollout.max_context is {max_context}, but {base.name} takes {base.context_limit} tokens.")
    return Chat(base.tokenizer, base.stop_ids, max_context, settings)


def _check_script(name: str, settings: RolloutSettings) -> None:
    """Refuse, or say, what a policy or a teacher that gives only text cannot honour."""
    if settings.prefill and api_model(settings.policy):
        raise UsageError(f"{NO_PREFILL} Drop --prefill, or play with --model.")
    if settings.prefill:
        log.warning(f"{name} writes whole replies, so --prefill does not begin them.")
    if settings.chat_template_kwargs and settings.policy and not api_model(name):
        log.warning(f"{name} has no chat template, so --template-arg does not change what it sees.")


class Session:
    def __init__(self, home: Home, run: Run, world: World, start: Reference, on_progress: OnProgress | None) -> None:
        self.home, self.run, self.world, self.start = home, run, world, start
        self.settings = with_secrets(run.given_settings, run.kind)
        self.episodes = EpisodeStore(home, run.name)
        self.policy: Policy | None = None
        self.trackers = Trackers(self.settings.run.report_to, home.folder(run.name))
        self.successes = Successes(home, run, self.settings, self.note)
        self._on_progress = on_progress
        self._held = ExitStack()
        self._success_checked = False
        # Both are found now, so that a mistake in either shows before any weights load.
        player = None if run.kind == "rescore" else self.settings.rollout.policy or self.settings.teacher.policy
        if player:
            _check_script(player, self.settings.rollout)
        self._endpoint = self._open_endpoint(player)
        teacher = self.settings.teacher.policy
        self._teacher = self._script(teacher, self.settings.rollout.temperature) if teacher else None

    def close(self) -> None:
        self._held.close()

    def report(self, stage: str, done: int, total: int, metrics: Mapping[str, float] | None = None) -> None:
        if self._on_progress:
            self._on_progress(Progress(self.run.name, stage, done, total, metrics or {}))

    def record(self, step: int, metrics: Mapping[str, float], replace: bool = False) -> None:
        """Store metrics, and pass on to the trackers those that they did not get before a resume."""
        home, name = self.home, self.run.name
        new = {key: value for key, value in metrics.items() if replace or not has_metric(home, name, step, key)}
        if new:
            record_metrics(home, name, step, new, replace)
            self.trackers.send(self.run, step, new)

    def amend(self, layer: Layer) -> None:
        """Store settings that could only be settled now."""
        self.settings = changed(self.settings, layer)
        stored = build(flatten(self.run.settings) | layer)  # Not `self.settings`, which hold the secrets.
        self.run = update_run(self.home, self.run.name, settings=stored.model_dump())

    def note(self, **provenance: Any) -> None:
        self.run = update_run(self.home, self.run.name, provenance=self.run.provenance | provenance)

    def pin(self, what: str, content: object) -> None:
        """Remember an input's hash, and refuse to go on if it had another before."""
        pins, present = self.run.provenance.get("pins", {}), {what: content_id(scrubbed(content))}
        if what not in pins:
            self.note(pins=pins | present)
        elif pins[what] != content_id(content):  # As it was hashed where no secret in it was known, or by 0.1.0.
            refuse_changes(self.run.name, {what: pins[what]}, present)

    @cached_property
    def base(self) -> "Base":
        self.report("Loading", 0, 1)
        if self.settings.model.loader == "unsloth":
            from ..models.unsloth_loader import import_unsloth

            import_unsloth()
        base = base_of(self.home, self.run)
        if base.added_tokens and self.settings.sampler.kind in ("vllm", "sglang"):
            raise UsageError(
                f"{self.start.exact} adds tokens, which a server cannot load with an adapter. Use --sampler local, "
                f"or give --model its merged copy: grpoctl export {self.start.exact} --merged --out DIR"
            )
        self.pin("the tokenizer", base.tokenizer.get_vocab())
        self.amend({"model.revision": base.revision})
        return base

    @cached_property
    def chat(self) -> "Chat":
        return open_chat(self.base, self.settings.rollout)

    @cached_property
    def replica(self) -> "Replica":
        """Only GRPO shares its work with other processes."""
        from ..models.team import Team
        from .replica import Replica, launched_replica

        if launched() and self.run.kind != "train":
            log.warning(f"{self.run.kind} runs in one process, so the others are idle.")
        return launched_replica() if launched() and self.run.kind == "train" else Replica(Team())

    def playable(self, split: Split, tasks: Sequence[Task]) -> list[Task]:
        """The tasks that can be played, which must be the same ones whenever the run is resumed."""
        self.world.require_reward()
        what = f"the {split} tasks"
        stored = what in self.run.provenance.get("pins", {})
        tasks = self.world.playable(tasks, None if self.settings.rollout.policy else self.chat, stored)
        if tasks and not self.episodes.count():
            self._check_success(tasks[0])
        self.pin(what, [(task.id, dict(task.data)) for task in tasks])
        return tasks

    def load(self, folder: Path | None, trainable: bool = False) -> "Policy":
        """Make the weights in `folder`, on the base, the policy that plays from now on."""
        self.policy, added_tokens = None, self.base.added_tokens  # Reading the base settles its revision.
        self.report("Loading", 0, 1)
        self.policy = self.replica.everywhere(type(self.replica).load, self.settings, folder, trainable, added_tokens)
        self.report("Loading", 1, 1)
        return self.policy

    def rewind(self) -> None:
        """Make the policy what it was when it was loaded."""
        self.replica.everywhere(type(self.replica).rewind)

    def save(self, folder: Path) -> None:
        self.replica.everywhere(type(self.replica).save, folder)

    def play(
        self, groups: Sequence[Group], step: int, split: Split, temperature: float, stage: str, vital: bool = True
    ) -> Iterator[list[Episode]]:
        """Each group, stored and graded, as it ends. What the registry already has is not played again.

        A `vital` pass in which nothing could be scored fails the run.
        """
        limits = self.settings.rollout
        engine = Engine(self.world.make_env, self._player(temperature), limits, self.settings.run.seed, self._teacher)
        total, done, scored, failure = sum(len(group.samples) for group in groups), 0, 0, None
        self.report(stage, 0, total)
        with closing(Pass(self.episodes, step, split, self.grading(self.run)).run(groups, engine)) as ended:
            for group in self.successes.settled(ended):
                done += len(group)
                scored += sum(episode.reward is not None and not episode.teacher for episode in group)
                failure = next((episode.error for episode in group if episode.error), failure)
                self.report(stage, done, total)
                if vital and not scored and failure and done >= HOPELESS_AFTER:
                    break
                yield group
        if vital and failure and not scored:
            raise RunError(
                f"None of {done} episodes could be scored: {failure.strip().splitlines()[-1]}\n"
                f"For the traceback: grpoctl show {self.run.name} --errors"
            )

    def _check_success(self, task: Task) -> None:
        if not self._success_checked:
            check_success_name(self.settings, Prober(self.world, self.settings, [task]).samples())
        self._success_checked = True

    def grading(self, played_in: Run) -> Grading:
        retries, steps = self.settings.rollout.retries, self.settings.train.steps
        steps_per_epoch = played_in.provenance.get("steps_per_epoch")
        return Grading(self.world.rewards, retries, steps, self.world.judge, steps_per_epoch)

    def _open_endpoint(self, policy: str | None) -> Endpoint | None:
        model = api_model(policy)
        return self._held.enter_context(closing(Endpoint(model, self.settings.api))) if model else None

    def _script(self, name: str, temperature: float) -> Script:
        if self._endpoint:
            return ApiPolicy(self._endpoint, self.settings.rollout, temperature, not self.settings.rollout.policy)
        return find_script(name, self.world.env_class)

    def _player(self, temperature: float) -> Model | Script:
        settings = self.settings.rollout
        if settings.policy:
            return self._script(settings.policy, temperature)
        stop_ids = frozenset() if settings.ignore_eos else self.chat.stop_ids
        decoding = Decoding(temperature, settings.top_p, settings.top_k, stop_ids, settings.min_p, self.chat.stop)
        sampler = local_sampler(self._loaded()) if self.settings.sampler.kind == "local" else self._servers
        return Model(self.chat, sampler, decoding, settings.max_new_tokens)

    def _loaded(self) -> "Policy":
        return self.policy or self.load(self.start.folder)

    @cached_property
    def _servers(self) -> Sampler:
        folder, context = self.home.folder(self.run.name), self.chat.max_context
        return server_sampler(self._held, self.settings, folder, context, self._loaded, self.save)
