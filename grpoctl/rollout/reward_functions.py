"""Grading episodes with the functions that `--reward` names."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any, Self

from ..core.env import Context, Task
from ..core.episode import Episode
from ..core.errors import UsageError, unknown
from ..core.messages import unmarked
from ..core.settings import RewardSettings
from ..inputs.plugins import RewardSpec, parse_reward
from .reward_call import SUPPLIED, Needs, Request, Score
from .reward_worker import CallFailed, CallTimedOut, RewardWorker
from .scores import with_scores


class RewardFunctions:
    """A run's reward functions. They load and run in a worker process, never here. Safe to share between threads."""

    def __init__(self, settings: RewardSettings, context: Context) -> None:
        self._specs = _specs(settings)
        self._columns: frozenset[str] = frozenset()
        self._worker = RewardWorker(self._specs, settings, context) if self._specs else None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        if self._worker:
            self._worker.close()

    def check(self, tasks: Sequence[Task]) -> None:
        """Refuse tasks that the functions cannot grade. Any task that lacks one of their columns now has None."""
        if not (self._worker and tasks):
            return
        first = {column: task for task in reversed(tasks) for column in task.data}
        for name, needs in self._worker.needs.items():
            for column in sorted(first.keys() & (SUPPLIED | ({"completion"} if needs.single else set()))):
                raise UsageError(
                    f"{first[column].source or 'Task ' + first[column].id}: the column {column!r} has the name of an "
                    f"argument that the reward {name} is given. Rename the column."
                )
            for argument in needs.required:
                if _column_for(argument, first) is None:
                    raise UsageError(
                        f"The reward {name} needs {argument!r}, which is no column of the tasks "
                        f"(they have: {', '.join(sorted(first)) or 'none'}). Rename a column, or point a built-in "
                        "reward at one with --reward-arg NAME.column=COLUMN."
                    )
        self._columns |= frozenset(first)

    def grade(self, episodes: Sequence[Episode], retries: int, max_steps: int = 0) -> list[Episode]:
        """Add the functions' weighted values to the environment's reward, for ungraded episodes of one task."""
        if not (self._worker and episodes):
            return [replace(episode, graded=True) for episode in episodes]
        columns = dict.fromkeys(sorted(self._columns)) | dict(episodes[0].task.data)
        scores = [
            _Grading(self._worker, spec.name, columns, max_steps).scores(episodes, retries) for spec in self._specs
        ]
        return [with_scores(episode, self._specs, own) for episode, *own in zip(episodes, *scores, strict=True)]


class _Grading:
    """One function at work on one group."""

    def __init__(self, worker: RewardWorker, name: str, columns: dict[str, Any], max_steps: int) -> None:
        self.worker, self.name, self.max_steps = worker, name, max_steps
        self.columns = _wanted(columns, worker.needs[name])

    def scores(self, episodes: Sequence[Episode], retries: int) -> list[Score]:
        if self.worker.needs[self.name].single:
            return [self._together([episode], 1 + retries)[0] for episode in episodes]
        return self._together(episodes, 1 + retries)

    def _together(self, episodes: Sequence[Episode], tries: int) -> list[Score]:
        """The whole group is tried again first, since a function may compare its members. Then each is tried alone."""
        scores = [Score(error="not called")] * len(episodes)
        answered = False
        for _ in range(tries):
            try:
                fresh, answered = self.worker.call(self._request(episodes)), True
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
        first = episodes[0]
        return Request(
            name=self.name,
            prompts=[_prompt(episode) for episode in episodes],
            completions=[[message.to_dict() for message in e.messages[e.prompt_messages :]] for e in episodes],
            completion_ids=[[token for turn in episode.turns for token in turn.reply_ids] for episode in episodes],
            columns=self.columns,
            global_step=max(0, first.step - (first.split == "train")),  # As in TRL: the steps finished so far.
            max_steps=self.max_steps,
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


def _column_for(argument: str, columns: Collection[str]) -> str | None:
    """A spreadsheet's `Gold Answer` serves the argument `gold_answer`."""
    if argument in columns:
        return argument
    return next((column for column in columns if column.lower().replace(" ", "_") == argument.lower()), None)


def _wanted(columns: dict[str, Any], needs: Needs) -> dict[str, Any]:
    wanted = {name: value for name, value in columns.items() if needs.any_column and name != "prompt"}
    # Another task's `Answer` is None here, and must not hide this task's `answer`.
    filled = [name for name, value in columns.items() if value is not None]
    for argument in needs.required + needs.optional:
        column = _column_for(argument, filled) or _column_for(argument, columns)
        if column is not None or argument in needs.required:
            wanted[argument] = None if column is None else columns[column]
    return wanted


def _prompt(episode: Episode) -> Any:
    prompt = episode.task.data.get("prompt")
    return (
        prompt
        if isinstance(prompt, str)
        else [unmarked(m.to_dict()) for m in episode.messages[: episode.prompt_messages]]
    )
