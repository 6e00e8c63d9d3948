"""A pass: groups of episodes, of which only those not yet in the registry are played and graded."""

import queue
import threading
import warnings
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace

from ..core.episode import Episode
from ..core.mixture import Name
from ..core.scrubbing import scrubbed
from ..core.task import Split, Task
from ..registry.episodes import EpisodeStore
from .engine import Engine
from .grading.functions import RewardFunctions
from .grading.judge import Judge
from .grading.lowest import awaits_lowest, with_lowest, with_lowest_share

# Each group that waits for its grades holds a thread. Play pauses here when it outruns the reward functions.
MAX_GRADING = 64


@dataclass(frozen=True)
class Group:
    """The episodes `samples` of one task, at place `index` in their pass. If `taught`, a teacher plays the last."""

    index: int
    task: Task
    samples: range
    taught: bool = False


@dataclass(frozen=True)
class Grading:
    """The reward functions and the judge, if the run has any, and what they are told."""

    functions: RewardFunctions | None
    retries: int
    max_steps: int
    judge: Judge | None = None
    steps_per_epoch: float | None = None

    def changes(self, members: Sequence[Episode]) -> list[Episode]:
        """The members of a group whose grade is new. A judge may score them all again, as it sets them side by side."""
        earlier, fresh = [m for m in members if m.graded], [m for m in members if not m.graded]
        fresh = with_lowest_share(fresh) if self.functions or self.judge else [replace(m, graded=True) for m in fresh]
        if self.functions:
            fresh = self.functions.grade(fresh, self.retries, self.max_steps, self.steps_per_epoch)
        fresh = self.judge.grade(fresh, earlier, self.retries) if self.judge else fresh
        return with_lowest(fresh, list({member.sample: member for member in (*earlier, *fresh)}.values()))

    def awaited_by(self, played: Episode) -> bool:
        """Whether an episode's reward is not final until its group is graded."""
        return played.outcome != "error" and bool(self.functions or self.judge or awaits_lowest(played))


class Pass:
    def __init__(self, store: EpisodeStore, step: int, split: Split, gradings: Mapping[Name, Grading]) -> None:
        self._store, self._step, self._split, self._gradings = store, step, split, gradings
        self._functions = [grading.functions for grading in gradings.values() if grading.functions]
        self._open: dict[int, tuple[int, list[Episode]]] = {}
        self._graded: queue.SimpleQueue[tuple[list[Episode], list[Episode]] | BaseException] = queue.SimpleQueue()
        self._grading_now = 0
        self._graders = threading.Semaphore(max(MAX_GRADING, sum(own.workers for own in self._functions)))

    def run(self, groups: Sequence[Group], engine: Engine) -> Generator[list[Episode], None, None]:
        """Yield each group once it is stored and graded, in the order in which they end."""
        whole = {group.index for group in groups if len(self._stored(group)) == len(group.samples)}
        yield from self.grade(self._stored(group) for group in groups if group.index in whole)
        with closing(engine.play(self._blanks(group for group in groups if group.index not in whole))) as playing:
            for episode in playing:
                if episode is not None:
                    episode = replace(episode, graded=not self._gradings[episode.task.source_name].awaited_by(episode))
                    self._store.add(episode)
                    self._note(episode)
                while not self._graded.empty():
                    yield self._next_graded()
        while self._grading_now:
            yield self._next_graded()

    def grade(self, groups: Iterable[list[Episode]]) -> Generator[list[Episode], None, None]:
        """Yield stored groups, which need no play, once they are graded. Only a few are in memory at a time."""
        for members in groups:
            self._settle(members)
            while not self._graded.empty():
                yield self._next_graded()
        while self._grading_now:
            yield self._next_graded()

    def _stored(self, group: Group) -> list[Episode]:
        episodes = self._store.read(self._step, self._split, group.task.id)
        return [replace(e, task=group.task, group=group.index) for e in episodes if e.sample in group.samples]

    def _blanks(self, groups: Iterable[Group]) -> Iterator[Episode]:
        for group in groups:
            self._open[group.index] = len(group.samples), []
            stored = {episode.sample: episode for episode in self._stored(group)}
            for sample in group.samples:
                if sample in stored:
                    self._note(stored[sample])
                else:
                    teacher = group.taught and sample == group.samples[-1]
                    yield Episode(group.task, self._step, self._split, group.index, sample, teacher=teacher)

    def _note(self, episode: Episode) -> None:
        size, members = self._open[episode.group]
        members.append(episode)
        if len(members) == size:
            del self._open[episode.group]
            self._settle(members)

    def _settle(self, members: list[Episode]) -> None:
        members.sort(key=lambda member: member.sample)
        _check_same_start(members)
        self._grading_now += 1
        if all(member.graded for member in members):
            self._graded.put((members, []))
        else:
            with self._waiting():
                self._graders.acquire()
            threading.Thread(target=self._grade, args=(members,), daemon=True).start()

    def _grade(self, members: list[Episode]) -> None:
        try:
            graded = self._gradings[members[0].task.source_name].changes(members)
            samples = {episode.sample for episode in graded}
            self._graded.put(([member for member in members if member.sample not in samples], graded))
        except BaseException as error:
            self._graded.put(error)
        finally:
            self._graders.release()

    @contextmanager
    def _waiting(self) -> Iterator[None]:
        with ExitStack() as waits:
            for functions in self._functions:
                waits.enter_context(functions.waits.waiting())
            yield

    def _next_graded(self) -> list[Episode]:
        with self._waiting():
            result = self._graded.get()
        if isinstance(result, BaseException):
            raise result
        self._grading_now -= 1
        earlier, graded = result
        self._store.grade(graded)
        return sorted(earlier + graded, key=lambda member: member.sample)


def _check_same_start(members: Sequence[Episode]) -> None:
    shown = ([m.to_dict() for m in member.messages[: member.prompt_messages]] for member in members)
    prompts = [scrubbed(prompt) for prompt in shown if prompt]  # As those that a resume read from the registry are.
    if any(prompt != prompts[0] for prompt in prompts):
        warnings.warn(
            "reset() gave different prompts for one task, or an agent opened with different ones, so a group's rewards "
            "are not comparable. Draw all randomness from random.Random(task.seed), or in an agent from the row.",
            stacklevel=1,
        )
