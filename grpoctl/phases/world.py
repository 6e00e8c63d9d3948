"""A run's environment, tasks and reward functions: all that can be checked before any weights load."""

import inspect
import traceback
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from ..core.env import Context, Env
from ..core.errors import UsageError, unknown
from ..core.messages import Message, with_system
from ..core.settings import Settings
from ..core.task import Split, Task
from ..inputs.plugins import find_env, instantiate
from ..rollout.judge import Judge
from ..rollout.ray_envs import remote_envs
from ..rollout.reward_functions import RewardFunctions
from ..rollout.tools import with_tools
from ..sandbox.choose import remove_leftovers

if TYPE_CHECKING:
    from ..rollout.chat import Chat


class World:
    def __init__(
        self, settings: Settings, context: Context, rewards: RewardFunctions | None, judge: Judge | None
    ) -> None:
        self.env_class = find_env(settings.env.name)
        self.rewards, self.judge = rewards, judge
        self._name, self._system = settings.env.name, settings.rollout.system
        self._tasks: dict[Split, list[Task]] = {}
        _check_arguments(self.env_class, settings.env.args)
        self._make_here = partial(instantiate, self.env_class, settings.env.args, context)
        self.make_env: Callable[[], Env] = self._make_here

    def require_reward(self) -> None:
        if not (self.env_class.rewarded or self.rewards or self.judge):
            raise UsageError(f"{self._name} has no reward of its own. Add --reward NAME or --reward FILE.py:FUNCTION.")

    def tasks(self, split: Split) -> list[Task]:
        if split not in self._tasks:
            with self._asking() as env:
                tasks = list(env.tasks(split))
            if strays := [task for task in tasks if not (isinstance(task, Task) and isinstance(task.id, str))]:
                raise UsageError(f"tasks() must give grpoctl.Task objects with string ids, not {strays[0]!r:.100}.")
            if repeated := [name for name, count in Counter(task.id for task in tasks).items() if count > 1]:
                raise UsageError(
                    f"{self._name} has several {split} tasks with the id {repeated[0]!r}. Ids must differ."
                )
            self._tasks[split] = tasks
        return self._tasks[split]

    def prompts(self, tasks: Sequence[Task]) -> list[list[Message] | None]:
        """Each task's prompt, where the environment can tell it without a reset."""
        with self._asking() as env:
            prompts = (p and with_system(list(map(Message.of, p)), self._system) for p in map(env.prompt, tasks))
            return [prompt and with_tools(prompt, env.tools) for prompt in prompts]

    def playable(self, tasks: Sequence[Task], chat: "Chat | None") -> list[Task]:
        """Check that the rewards can grade the tasks, and leave out those whose prompt fills the context."""
        if self.rewards:
            self.rewards.check(tasks)
        if self.judge:
            self.judge.check(tasks)
        if chat is None:
            return list(tasks)
        pairs = zip(tasks, self.prompts(tasks), strict=True)
        long = {task.id: task.source or task.id for task, prompt in pairs if prompt and not chat.fits(prompt)}
        if long:
            named = ", ".join(list(long.values())[:10]) + (", ..." if len(long) > 10 else "")
            message = f"Skipping {len(long)} prompt(s) too long for the context of {chat.max_context} tokens: {named}"
            warnings.warn(message, stacklevel=1)
        return [task for task in tasks if task.id not in long]

    @contextmanager
    def _asking(self) -> Iterator[Env]:
        """An environment that plays no episode. What it raises here is bad input, not a failed episode."""
        try:
            env = self._make_here()
            try:
                yield env
            finally:
                env.close()
        except UsageError:
            raise
        except Exception as error:
            frame = traceback.extract_tb(error.__traceback__)[-1]
            where = f"{Path(frame.filename).name}:{frame.lineno}"
            raise UsageError(f"{self._name} failed before any episode, at {where}: {error!r}") from error


@contextmanager
def open_world(settings: Settings, owner: str, cache: Path, judge: Judge | None = None) -> Iterator[World]:
    """Whatever sandboxes `owner` has left, now or in a killed process, are removed before and after."""
    context = Context(
        owner, cache, settings.rollout.max_turns, settings.data.use_splits, settings.data, settings.sandbox
    )
    remove_leftovers(context)
    try:
        with RewardFunctions(settings.reward, context) as rewards, ExitStack() as held:
            world = World(settings, context, rewards if settings.reward.functions else None, judge)
            if settings.ray.address:
                world.make_env = held.enter_context(remote_envs(settings.ray, settings.env, context))
            yield world
    finally:
        remove_leftovers(context)


def _check_arguments(env_class: type[Env], arguments: dict[str, object]) -> None:
    parameters = [] if env_class.__init__ is object.__init__ else [*inspect.signature(env_class).parameters.values()]
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
        for name in arguments.keys() - {parameter.name for parameter in parameters}:
            raise unknown("--env-arg", name, [parameter.name for parameter in parameters])
