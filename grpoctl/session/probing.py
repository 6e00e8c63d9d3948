"""Playing an environment with policies whose scores are known in advance, for `check`. Nothing is stored."""

import random
import string
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain
from weakref import WeakKeyDictionary

from ..core.env import Env
from ..core.episode import Episode
from ..core.messages import Message
from ..core.settings import Settings
from ..core.task import Task
from ..rollout.engine import Engine, Setup
from ..rollout.grading.success import Threshold, one_is_the_top, paying
from ..rollout.players import Reply, Script, find_script
from .environment import Environment
from .success_names import check_success_name

CHEAT = "cheat: "


class Prober:
    def __init__(self, environment: Environment, settings: Settings, tasks: Sequence[Task]) -> None:
        self._environment, self._settings, self._tasks = environment, settings, tasks
        self._cheats: dict[str, None] = {}
        self._noop = find_script("noop", environment.env_class)
        self._rule = Threshold.parse(settings.reward.success) if settings.reward.success else None

    def play_all(self) -> dict[str, list[Episode]]:
        """By policy, one graded episode for each task, in the tasks' order, with success as a run would have it."""
        played = self._by_policy()
        graded = {name: list(map(self._graded, episodes)) for name, episodes in played.items()}
        pairs = {name: list(zip(played[name], graded[name], strict=True)) for name in played}
        check_success_name(self._settings, chain(*graded.values()))
        if self._rule:
            return {name: list(map(self._rule.applied, episodes)) for name, episodes in graded.items()}
        specs = paying(self._settings.reward)
        if all(one_is_the_top(specs, *pair) for pair in chain(*pairs.values())):
            return graded
        return {name: [replace(e, success=own.success) for own, e in pairs[name]] for name in pairs}

    def samples(self) -> Iterator[Episode]:
        """Graded episodes, of which none is played until the first is asked for."""
        yield from map(self._graded, chain(*self._by_policy().values()))

    def _by_policy(self) -> dict[str, list[Episode]]:
        played = {"noop": self._play(self._nothing), "rubbish": self._play(_rubbish), "echo": self._play(_echo)}
        if self._environment.env_class.expert is not Env.expert:
            expert = find_script("expert", self._environment.env_class)
            played = {"expert": self._play(expert), "expert again": self._play(expert), **played}
        return played | {CHEAT + name: self._play(self._cheat(name)) for name in sorted(self._cheats)}

    def _play(self, script: Script) -> list[Episode]:
        blanks = [Episode(task, group=index) for index, task in enumerate(self._tasks)]
        engine = Engine(
            {None: Setup(self._environment.make_env, script, self._settings.rollout)}, self._settings.run.seed
        )
        return sorted(filter(None, engine.play(blanks)), key=lambda episode: episode.group)

    def _graded(self, episode: Episode) -> Episode:
        return episode if episode.graded else self._environment.grading().changes([episode])[0]

    def _nothing(self, env: Env, messages: Sequence[Message]) -> Reply | None:
        self._cheats |= dict.fromkeys(env.cheats())  # They are known only after a reset.
        return self._noop(env, messages)

    def _cheat(self, name: str) -> Script:
        left: WeakKeyDictionary[Env, list[str]] = WeakKeyDictionary()

        def script(env: Env, messages: Sequence[Message]) -> Reply | None:
            if env not in left:
                left[env] = list(env.cheats().get(name, ()))
            return Reply(left[env].pop(0)) if left[env] else self._noop(env, messages)

        return script


def _rubbish(env: Env, messages: Sequence[Message]) -> Reply:
    characters = string.ascii_letters + string.punctuation + " \n\x00é中"
    return Reply("".join(random.Random(len(messages)).choices(characters, k=200)))


def _echo(env: Env, messages: Sequence[Message]) -> Reply:
    return Reply(messages[-1].content)
