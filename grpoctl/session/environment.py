"""A run's environment, tasks and reward functions: all that can be checked before any weights load."""

import inspect
import traceback
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..core.env import Context, Env
from ..core.errors import UsageError, unknown
from ..core.messages import Message, with_system
from ..core.settings import Settings
from ..core.task import SPLITS, Split, Task
from ..inputs.code.plugins import instantiate
from ..inputs.data.chats import refuse_markup
from ..inputs.data.columns import at
from ..inputs.data.tasks import numbered
from ..inputs.tools.toolkit import Toolkit, env_with_tools
from ..inputs.tools.trl_classes import TrlEnv
from ..registry.home import Home
from ..registry.verdicts import Verdicts
from ..rollout.grading.functions import RewardFunctions
from ..rollout.grading.judge import Judge
from ..rollout.passes import Grading
from ..rollout.ray_envs import remote_envs
from ..rollout.tools import Tools, with_tools
from ..sandbox.choose import remove_leftovers
from .data.layouts import announce, announce_to_agent
from .settings.agents import AGENT, check_agent
from .settings.remote import open_judge

if TYPE_CHECKING:
    from ..rollout.agents.agent import Agent
    from ..rollout.chat import Chat


class Environment:
    def __init__(
        self,
        settings: Settings,
        context: Context,
        rewards: RewardFunctions | None,
        judge: Judge | None,
        toolkit: Toolkit,
    ) -> None:
        self.env_class = env_with_tools(settings.env.name, settings.env.has_tools)
        self.rewards, self.judge = rewards, judge
        self._name, self.system = settings.env.name, settings.rollout.system
        self._command, self._distills_alone = settings.env.agent_command, settings.distill.share == 1
        self._tasks: dict[Split, list[Task]] = {}
        self._data, self._retries = settings.data, settings.rollout.retries
        self.originals: dict[str, str] = {}  # The id that the environment gave each task, which repeats share.
        _check_arguments(self.env_class, settings.env.args)
        self._make_here: Callable[[], Env] = lambda: toolkit.equip(
            instantiate(self.env_class, settings.env.args, context)
        )
        self.make_env: Callable[[], Env] | Agent = self._make_here

    @property
    def rewardless(self) -> bool:
        """Whether nothing gives its episodes a reward. Only a run that distils alone can do without."""
        return not (self.rewards or self.judge or (self.env_class.rewarded and not self._command))

    def require_reward(self) -> None:
        if self._distills_alone or not self.rewardless:
            return
        if self._command:
            raise UsageError("A command's last line is a completion, not a reward. Add --reward to grade it.")
        raise UsageError(f"{self._name} has no reward of its own. Add --reward NAME or --reward FILE.py:FUNCTION.")

    def grading(self, max_steps: int = 0, steps_per_epoch: float | None = None) -> Grading:
        return Grading(self.rewards, self._retries, max_steps, self.judge, steps_per_epoch)

    def announce_columns(self) -> dict[str, Any]:
        """Say, and give, what became of the columns of each file of tasks."""
        data = self._data
        paths = filter(None, (data.path, data.eval_path) if self.env_class.reads_columns else ())
        say = announce_to_agent if self._name == AGENT else partial(announce, kind="tasks")
        return {path: say(path, data) for path in paths}

    def tasks(self, split: Split) -> list[Task]:
        if split not in self._tasks:
            with self._idle_env() as env:
                tasks = list(env.tasks(split))
            if strays := [task for task in tasks if not (isinstance(task, Task) and isinstance(task.id, str))]:
                raise UsageError(f"tasks() must give grpoctl.Task objects with string ids, not {strays[0]!r:.100}.")
            first = {task.id: task for task in reversed(tasks)}
            if clash := next((task for task in tasks if not same_task(task, first[task.id])), None):
                raise UsageError(f"{self._name} has several {split} tasks with the id {clash.id!r}. Ids must differ.")
            self._tasks[split] = numbered(tasks)
            self.originals |= {kept.id: task.id for kept, task in zip(self._tasks[split], tasks, strict=True)}
        return self._tasks[split]

    def tools(self) -> Tools:
        with self._idle_env() as env:
            return env.tools

    def prompts(self, tasks: Sequence[Task]) -> list[list[Message] | None]:
        """Each task's prompt, where the environment can tell it without a reset."""
        with self._idle_env() as env:
            prompts = (p and with_system(list(map(Message.of, p)), self.system) for p in map(env.prompt, tasks))
            return [prompt and with_tools(prompt, env.tools) for prompt in prompts]

    def playable(self, tasks: Sequence[Task], chat: "Chat | None", stored: bool = False) -> list[Task]:
        """Check that the rewards can grade the tasks, and leave out those whose prompt fills the context.

        Tasks that a run has `stored` can no longer be mended, so a bad reference fails only its own episodes.
        """
        with_columns = self._whole_file(tasks)
        if self.rewards:
            self.rewards.check(with_columns, environments=issubclass(self.env_class, TrlEnv))
        if self.judge:
            self.judge.check(with_columns)
        if self.rewards and not stored:
            self.rewards.check_rows(tasks)
        if chat is None:
            return list(tasks)
        pairs = list(zip(tasks, self.prompts(tasks), strict=True))
        refuse_own_markup(((task.source or task.id, prompt) for task, prompt in pairs if prompt), chat)
        long = {task.id: task.source or task.id for task, prompt in pairs if prompt and not fits(task, prompt, chat)}
        if long:
            named = ", ".join(list(long.values())[:10]) + (", ..." if len(long) > 10 else "")
            message = f"Skipping {len(long)} prompt(s) too long for the context of {chat.max_context} tokens: {named}"
            warnings.warn(message, stacklevel=1)
        return [task for task in tasks if task.id not in long]

    def _whole_file(self, tasks: Sequence[Task]) -> Sequence[Task]:
        """Add the rest of the tasks' file, since a column that only its other rows fill is still a column."""
        if not (tasks and self.env_class.reads_columns and self._tasks):  # A rescore reads no file: it may be gone.
            return tasks
        file = str(tasks[0].source).rpartition(":")[0] + ":"
        return [*tasks, *(task for split in SPLITS for task in self.tasks(split) if str(task.source).startswith(file))]

    @contextmanager
    def _idle_env(self) -> Iterator[Env]:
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
def open_environment(settings: Settings, owner: str, home: Home) -> Iterator[Environment]:
    """Open it with its rewards and judge. Sandboxes that `owner` left, even when killed, go before and after."""
    context = Context(
        owner, home.cache, settings.rollout.max_turns, settings.data.use_splits, settings.data, settings.sandbox
    )
    remove_leftovers(context)
    try:
        with ExitStack() as held:
            judge = held.enter_context(open_judge(settings, Verdicts(home.path)))
            rewards = held.enter_context(RewardFunctions(settings.reward, context))
            toolkit = Toolkit(settings.env, settings.rollout.turn_timeout, held)
            environment = Environment(settings, context, rewards if settings.reward.functions else None, judge, toolkit)
            if settings.env.name == AGENT:
                from ..rollout.agents.opening import open_agent  # It brings in the HTTP server.

                check_agent(settings)
                graded = bool(environment.rewards or judge) or environment.rewardless  # Then a completion is no error.
                environment.make_env = held.enter_context(open_agent(settings.env, settings.rollout, context, graded))
            elif settings.ray.address:
                environment.make_env = held.enter_context(remote_envs(settings.ray, settings.env, context))
            yield environment
    finally:
        remove_leftovers(context)


def same_task(one: Task, other: Task) -> bool:
    """Whether two tasks with one id are a repeat, and not a clash of ids."""
    return one is other or (one.data == other.data and bool(one.data or one.seed == other.seed))


def fits(task: Task, prompt: Sequence[Message], chat: "Chat") -> bool:
    """Whether a prompt leaves room for a reply. One that cannot be shown at all is refused by its task's row."""
    with at(task.source or task.id):
        return chat.fits(prompt)


def refuse_own_markup(prompts: Iterable[tuple[str, Sequence[Message]]], chat: "Chat") -> None:
    """Refuse a prompt, by its source, that has already been through this model's chat template."""
    tokens = [token.content for token in chat.tokenizer.added_tokens_decoder.values() if token.special]
    before, _, after = chat.tokenizer.decode(chat.opening([Message("user", "QQQ")], prefill=False).ids).partition("QQQ")
    frame = (before.strip().rpartition("\n")[2], after.strip())
    for source, prompt in prompts:
        with at(source):
            refuse_markup(prompt, tokens, frame)


def _check_arguments(env_class: type[Env], arguments: dict[str, object]) -> None:
    parameters = [] if env_class.__init__ is object.__init__ else [*inspect.signature(env_class).parameters.values()]
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
        for name in arguments.keys() - {parameter.name for parameter in parameters}:
            raise unknown("--env-arg", name, [parameter.name for parameter in parameters])
