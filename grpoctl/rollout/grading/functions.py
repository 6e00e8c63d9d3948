"""Grading episodes with the functions that `--reward` names."""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any, Self

from ...core.env import Context
from ...core.episode import Episode
from ...core.errors import UsageError, unknown
from ...core.images import names_in, with_paths
from ...core.progress import log
from ...core.settings import RewardSettings
from ...core.task import Task
from ...inputs.code.plugins import RewardSpec, parse_reward
from ...inputs.tools.snapshots import STATE
from .arguments import column_for, completion_of, prompt_of, verl_columns, wanted_columns
from .call import ENVIRONMENTS, SUPPLIED, VERL, Request, Score
from .pool import RewardPool
from .process import Launcher
from .rows import refuse_unreadable
from .waits import Waits
from .worker import CallFailed, CallTimedOut


class RewardFunctions:
    """A run's reward functions. They load and run in worker processes, never here. Safe to share between threads."""

    def __init__(self, settings: RewardSettings, context: Context) -> None:
        self.workers = settings.workers or 1
        self._specs = _specs(settings)
        self._columns: frozenset[str] = frozenset()
        self._answer_named = bool(context.data.answer)
        self._blind = [s.name for s in self._specs if s.model and settings.args.get(s.name, {}).get("reads") != "reply"]
        self._pools: dict[str, RewardPool] = {}
        self._launcher = Launcher() if self._specs else None
        try:
            self._load(settings, context)
        except BaseException:
            self.__exit__()
            raise
        self._needs = {spec.name: self._pools[spec.name].needs[spec.name] for spec in self._specs}
        self.waits = Waits(self._specs, self._needs, settings.workers)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        if self._launcher:
            self._launcher.close()
        for pool in set(self._pools.values()):
            pool.close()

    def check(self, tasks: Sequence[Task], environments: bool = False) -> None:
        """Refuse tasks that the functions cannot grade. Any task that lacks one of their columns now has None.

        With `environments`, the episodes will have what that argument is made of.
        """
        if not tasks:
            return
        first = {column: task for task in reversed(tasks) for column in task.data}
        for name, needs in self._needs.items():
            given = {*SUPPLIED, *["completion"] * needs.single, *[ENVIRONMENTS] * environments}
            for column in sorted(first.keys() & given):
                raise UsageError(
                    f"{first[column].source or 'Task ' + first[column].id}: the column {column!r} has the name of an "
                    f"argument that the reward {name} is given. Rename the column."
                )
            if needs.verl:
                self._check_verl(name, tasks)
            if ENVIRONMENTS in needs.required and ENVIRONMENTS not in {*given, *first}:
                raise UsageError(
                    f"The reward {name} needs `environments`, which are objects of a class written for TRL's "
                    "environment_factory. Name that class with --env FILE.py:CLASS."
                )
            for argument in (argument for argument in needs.required if argument not in given):
                if column_for(argument, first) is None and not (needs.verl and argument in VERL):
                    raise UsageError(
                        f"The reward {name} needs {argument!r}, which is no column of the tasks "
                        f"(they have: {', '.join(sorted(first)) or 'none'}). Name a file's `answer` with --answer, "
                        "rename a column, or point a built-in reward at one with --reward-arg NAME.column=COLUMN."
                    )
        pictured = next((task for task in tasks if names_in(task.data)), None)
        if pictured and self._blind:
            raise UsageError(
                f"{pictured.source or 'Task ' + pictured.id}: the reward model {self._blind[0]} is shown no images. "
                f"Use --judge, or have it read only the reply: --reward-arg {self._blind[0]}.reads=reply"
            )
        self._columns |= frozenset(first)

    def check_rows(self, tasks: Sequence[Task]) -> None:
        """After `check`: refuse tasks whose reference or schema a function cannot read."""
        for name, needs in self._needs.items():
            if needs.checked:
                refuse_unreadable(self._pools[name].first, name, needs, tasks)

    def grade(
        self, episodes: Sequence[Episode], retries: int, max_steps: int = 0, steps_per_epoch: float | None = None
    ) -> list[Episode]:
        """Add the functions' weighted values to the environment's reward, for ungraded episodes of one task."""
        if not (self._specs and episodes):
            return [replace(episode, graded=True) for episode in episodes]
        columns = dict.fromkeys(sorted(self._columns)) | with_paths(episodes[0].task.data)
        state = _trainer_state(episodes[0], max_steps, steps_per_epoch)
        begun = []
        for name, needs in self._needs.items():
            wanted = wanted_columns(verl_columns(columns, self._answer_named) if needs.verl else columns, needs)
            begun.append(_Grading(self._pools[name], name, wanted, state, self.waits).begin(episodes, 1 + retries))
        scores = [list(chain.from_iterable(finish())) for finish in begun]
        return [
            _with_scores(episode, self._specs, _named_apart(episode, self._specs, own))
            for episode, *own in zip(episodes, *scores, strict=True)
        ]

    def _load(self, settings: RewardSettings, context: Context) -> None:
        """Start the workers. A reward model has its own, so neither `reward.workers` nor another's fault reloads it."""
        pools = [([spec for spec in self._specs if not spec.model], settings)]
        pools += [([spec], settings.model_copy(update={"workers": 1})) for spec in self._specs if spec.model]
        for specs, own in pools:
            if specs and self._launcher:
                pool = RewardPool(self._launcher, specs, own, context)
                self._pools |= dict.fromkeys(pool.needs, pool)

    def _check_verl(self, name: str, tasks: Sequence[Task]) -> None:
        rows = [verl_columns(task.data, self._answer_named) for task in tasks]
        absent = {key for key in self._needs[name].required if key in VERL and all(row[key] is None for row in rows)}
        if "ground_truth" in absent:
            raise UsageError(
                f"The reward {name} needs a ground truth, and no task has `reward_model.ground_truth`, `ground_truth` "
                "or `answer`. Name its column with --answer COLUMN, or give the parameter a default."
            )
        if "data_source" in absent:
            log.warning(f"The tasks have no column `data_source`, so the reward {name} gets None for it.")


class _Grading:
    """One function at work on one group."""

    def __init__(
        self, pool: RewardPool, name: str, columns: dict[str, Any], state: dict[str, Any], waits: Waits
    ) -> None:
        self.pool, self.name, self.columns, self.state, self.waits = pool, name, columns, state, waits

    def begin(self, episodes: Sequence[Episode], tries: int) -> Callable[[], list[list[Score]]]:
        calls = [[episode] for episode in episodes] if self.pool.needs[self.name].single else [episodes]
        return self.pool.begin(self.name, [partial(self._timed, members, tries) for members in calls])

    def _timed(self, episodes: Sequence[Episode], tries: int) -> list[Score]:
        with self.waits.calling(self.name):
            return self._together(episodes, tries)

    def _together(self, episodes: Sequence[Episode], tries: int) -> list[Score]:
        """The whole group is tried again first, since a function may compare its members. Then each is tried alone."""
        scores = [Score(error="not called")] * len(episodes)
        answered = False
        for attempt in range(tries):
            try:
                # A retry has its process to itself, since a server may have refused so many calls at once.
                fresh, answered = self.pool.call(self._request(episodes), alone=attempt > 0), True
            except CallFailed as failure:
                fresh = [Score(error=str(failure))] * len(episodes)
                if isinstance(failure, CallTimedOut) and len(episodes) > 1:
                    break
            scores = [new if old.error else old for old, new in zip(scores, fresh, strict=True)]
            if not any(score.error for score in scores):
                return scores
        # A function that did answer is not asked singly: one that always gives one value would then seem right.
        if answered or len(episodes) == 1:
            return scores
        return [self._together([episode], max(1, tries - 1))[0] for episode in episodes]

    def _request(self, episodes: Sequence[Episode]) -> Request:
        return Request(
            name=self.name,
            prompts=list(map(prompt_of, episodes)),
            completions=list(map(completion_of, episodes)),
            completion_ids=[[token for turn in episode.turns for token in turn.reply_ids] for episode in episodes],
            columns=self.columns,
            trainer_state=self.state,
            environments=[episode.info[STATE] for episode in episodes if STATE in episode.info],
        )


def _specs(settings: RewardSettings) -> list[RewardSpec]:
    specs = [parse_reward(spec) for spec in settings.functions]
    names = [spec.name for spec in specs]
    for name in names:
        if name and names.count(name) > 1:
            raise UsageError(f"Two rewards are named {name!r}. Drop one, or give one of the functions another name.")
    for name in sorted(settings.args.keys() - set(names)):
        raise UsageError(f"--reward-arg is for a reward that no --reward names. {unknown('reward', name, names)}")
    return specs


def _trainer_state(episode: Episode, max_steps: int, steps_per_epoch: float | None) -> dict[str, Any]:
    """TRL's `trainer_state`, which counts the steps that are finished."""
    step = max(0, episode.step - (episode.split == "train"))
    epoch = step / steps_per_epoch if steps_per_epoch else None
    return {"global_step": step, "max_steps": max_steps, "epoch": epoch if step else 0.0}


def _named_apart(episode: Episode, specs: Sequence[RewardSpec], scores: Sequence[Score]) -> Sequence[Score]:
    """Rename a part whose name is taken to `FUNCTION.NAME`, so that neither value is lost."""
    if not any(score.metrics for score in scores):
        return scores
    uses = Counter(chain(episode.parts, (spec.name for spec in specs), *(score.metrics for score in scores)))

    def renamed(function: str, parts: Mapping[str, float]) -> dict[str, float]:
        return {f"{function}.{name}" if uses[name] > 1 else name: value for name, value in parts.items()}

    return [
        replace(score, metrics=renamed(spec.name, score.metrics)) for spec, score in zip(specs, scores, strict=True)
    ]


def _with_scores(episode: Episode, specs: Sequence[RewardSpec], scores: Sequence[Score]) -> Episode:
    """The episode with the reward and the success that follow from what each function gave it."""
    values = [(spec, score.value) for spec, score in zip(specs, scores, strict=True) if score.value is not None]
    reward = episode.reward
    if values:
        reward = (reward or 0.0) + sum(spec.weight * value for spec, value in values)
    errors = [score.error for score in scores if score.error]
    if reward is not None and not math.isfinite(reward):
        errors.append(f"The weighted rewards add up to {reward}.")
    if errors:
        return replace(episode, outcome="error", reward=None, success=None, error="\n".join(errors), graded=True)
    passed = [value >= 1 for spec, value in values if spec.weight > 0]
    metrics = {name: value for score in scores for name, value in score.metrics.items()}
    return replace(
        episode,
        reward=reward,
        parts={**metrics, **episode.parts, **{spec.name: value for spec, value in values}},
        success=all(passed) if episode.success is None and passed else episode.success,
        info={**episode.info, **{name: value for score in scores for name, value in score.extras.items()}},
        graded=True,
    )
