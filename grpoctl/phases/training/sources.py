"""Where a training step's data comes from: a warm start's examples, or groups that are played, stored or refilled."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

from ...core.episode import Episode
from ...core.settings import Settings
from ...learning.advantages import group_has_signal
from ...learning.curriculum import Curriculum
from ...learning.learner import Update
from ...learning.schedules import task_index
from ...rollout.passes import Group
from ...session.rollouts import Rollouts
from ...session.run_log import RunLog
from ...session.states import Position
from ...session.successes import Successes
from .steering import Steering

Groups = list[list[Episode]]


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
    """Gives a GRPO step's groups, graded and stored under that step. `shares` are the curriculum's, of its levels.

    Within a step, no two groups may share an index, and no two episodes of a task a sample number.
    """

    def groups(self, at: Position, shares: Sequence[float]) -> Draw: ...


@dataclass(frozen=True)
class FreshGroups:
    """Plays new tasks. With refills (DAPO's dynamic sampling), further ones take the place of groups that tied."""

    settings: Settings
    curriculum: Curriculum
    rollouts: Rollouts
    steering: Steering | None = None

    def groups(self, at: Position, shares: Sequence[float]) -> Draw:
        kept = played = self._play(at, shares, self.settings.train.groups_per_step, [])
        for _ in range(self.settings.grpo.refill_rounds):
            useful = [group for group in kept if group_has_signal(group)]
            if len(useful) == len(kept):
                break
            fresh = self._play(at, shares, len(kept) - len(useful), played)
            kept, played = useful + fresh, played + fresh
        return Draw(kept, played)

    def _play(self, at: Position, shares: Sequence[float], count: int, earlier: Groups) -> Groups:
        rollout, teacher = self.settings.rollout, self.settings.teacher
        size, taught = rollout.num_generations, bool(teacher.policy) and at.step <= (teacher.steps or at.step)
        draws = Counter(group[0].task.id for group in earlier)
        groups = []
        for index in range(len(earlier), len(earlier) + count):
            steered = self.steering.draw(at, index, draws) if self.steering else None
            task = steered or self.curriculum.draw(shares, at.drawn)
            groups.append(Group(index, task, range(draws[task.id] * size, (draws[task.id] + 1) * size), taught))
            draws[task.id] += 1
        ended = self.rollouts.play(groups, at.step, "train", rollout.temperature, "Playing", must_score=not earlier)
        return sorted(ended, key=lambda group: group[0].group)


@dataclass(frozen=True)
class StoredGroups:
    """Copies the groups that `--from-run` names into the first steps, `then` hands over to another source."""

    run_log: RunLog
    successes: Successes
    stored: Groups
    by_another_policy: bool
    then: GroupSource

    def groups(self, at: Position, shares: Sequence[float]) -> Draw:
        train, groups = self.run_log.settings.train, []
        for index, group in enumerate(self.stored[(at.step - 1) * train.groups_per_step :][: train.groups_per_step]):
            decided = self.successes.decided(group, train.from_run or "")
            groups.append([replace(episode, step=at.step, split="train", group=index) for episode in decided])
            self.run_log.episodes.add(*groups[-1])
        return Draw(groups, groups, at.step > 1 or self.by_another_policy) if groups else self.then.groups(at, shares)
