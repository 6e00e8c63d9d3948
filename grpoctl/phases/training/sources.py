"""Where a training step's data comes from: a warm start's examples, or groups that are played, stored or refilled."""

from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

from ...core.episode import Episode, source_of
from ...core.mixture import Name, by_source
from ...core.settings import Settings
from ...learning.advantages import group_has_signal
from ...learning.learner import Update
from ...learning.schedules import task_index
from ...rollout.passes import Group
from ...session.rollouts import Rollouts
from ...session.run_log import RunLog
from ...session.states import Position
from ...session.successes import Successes
from .drawing import Drawing, Shares
from .steering import Steering

Groups = list[list[Episode]]

FAILED_GROUPS = 4  # So many of a source in a row, or a whole step's, end the run. One bad task must not.


class Batch(NamedTuple):
    """A step's `data` for the objective and, if it was made of graded `groups`, those and the tokens they cost."""

    data: object
    metrics: dict[str, float]
    groups: Sequence[Sequence[Episode]] = ()
    sampled_tokens: int | None = None


class Source(Protocol):
    def batch(self, at: Position) -> Batch: ...

    def during(self, update: Callable[[], Update], following: Position | None) -> Update:
        """Run the update on the last batch. A source may make that of the `following` step meanwhile."""
        return update()


@dataclass(frozen=True)
class Examples(Source):
    """A `Source` of `size` places among a warm start's `count` examples, which are shuffled anew for each epoch."""

    count: int
    size: int
    seed: int

    def batch(self, at: Position) -> Batch:
        drawn = range((at.step - 1) * self.size, at.step * self.size)
        return Batch([task_index(place, self.count, self.seed) for place in drawn], {"epoch": drawn.stop / self.count})


class Draw(NamedTuple):
    """The groups to train on, and all that were `played` to get them, of which the first give the step's metrics.

    `off_policy` says that other weights played them, and holds for the whole step.
    """

    kept: Groups
    played: Groups
    off_policy: bool = False


class GroupSource(Protocol):
    """Gives a GRPO step's groups, graded and stored under that step. `shares` are the curricula's, of their levels.

    Within a step, no two groups may share an index, and no two episodes of a task a sample number.
    """

    def groups(self, at: Position, shares: Shares) -> Draw: ...


@dataclass(frozen=True)
class FreshGroups:
    """Plays new tasks. With refills (DAPO's dynamic sampling), a group that tied gives way to one of its source."""

    settings: Settings
    drawing: Drawing
    rollouts: Rollouts
    steering: Steering | None = None

    def groups(self, at: Position, shares: Shares) -> Draw:
        names = self.drawing.sources(at.step)
        limit = min(FAILED_GROUPS, len(names))
        may_fail = {name for name in names if at.of(name).failed_groups + names.count(name) < limit}
        kept = played = self._play(at, shares, names, [], may_fail)
        for name, groups in by_source(played, source_of).items():
            failed = all(e.outcome == "error" for group in groups for e in group if not e.teacher)
            at.of(name).failed_groups = at.of(name).failed_groups + len(groups) if failed else 0
        for _ in range(self.settings.grpo.refill_rounds):
            if not (tied := [source_of(group) for group in kept if not group_has_signal(group)]):
                break
            fresh = self._play(at, shares, tied, played, may_fail=tied)
            kept, played = [*filter(group_has_signal, kept), *fresh], played + fresh
        return Draw(kept, played)

    def _play(
        self, at: Position, shares: Shares, names: Sequence[Name], earlier: Groups, may_fail: Collection[Name]
    ) -> Groups:
        draws = Counter(group[0].task.id for group in earlier)
        groups = []
        for index, name in enumerate(names, len(earlier)):
            size, teacher = self.drawing.settings[name].rollout.num_generations, self.drawing.settings[name].teacher
            taught = bool(teacher.policy) and at.step <= (teacher.steps or at.step)
            steered = self.steering.draw(at, index, draws) if self.steering else None
            task = steered or self.drawing.task(name, at, shares)
            groups.append(Group(index, task, range(draws[task.id] * size, (draws[task.id] + 1) * size), taught))
            draws[task.id] += 1
        ended = self.rollouts.play(groups, at.step, "train", self.settings.rollout.temperature, "Playing", may_fail)
        return sorted(ended, key=lambda group: group[0].group)


@dataclass(frozen=True)
class StoredGroups:
    """Copies the groups that `--from-run` names into the first steps, `then` hands over to another source."""

    run_log: RunLog
    successes: Successes
    stored: Groups
    by_another_policy: bool
    then: GroupSource

    def groups(self, at: Position, shares: Shares) -> Draw:
        train, groups = self.run_log.settings.train, []
        for index, group in enumerate(self.stored[(at.step - 1) * train.groups_per_step :][: train.groups_per_step]):
            decided = self.successes.of[None].decided(group, train.from_run or "")
            groups.append([replace(episode, step=at.step, split="train", group=index) for episode in decided])
            self.run_log.episodes.add(*groups[-1])
        return Draw(groups, groups, at.step > 1 or self.by_another_policy) if groups else self.then.groups(at, shares)
