"""The GRPO loop: pick tasks, roll out, update, record."""

import math
import random
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace

from ...core.episode import Episode
from ...core.errors import RunError, UsageError
from ...core.progress import log
from ...core.seeds import derive_seed
from ...core.task import Task
from ...learning import schedules
from ...learning.advantages import group_has_signal
from ...learning.curriculum import Curriculum
from ...registry.checkpoints import validation_metric
from ...registry.grades import count_unscored
from ...registry.metrics import has_metric, read_metrics
from ...rollout.passes import Group
from ...session.data.warm_start_tokens import with_tokens
from ...session.replica import Replica
from ...session.session import Result, Session
from ...session.states import read_position
from ..evaluation import as_metrics, evaluate
from .final_test import final_test
from .saving import latest_state, save
from .splits import Splits, training_splits
from .step_metrics import level_metrics, policy_metrics
from .stored_groups import stored_groups
from .trainability import check_grpo, check_start

SOLVED_AFTER = 5

Groups = list[list[Episode]]


@dataclass
class Position:
    """Where training stands after `step` of `steps`. With the optimiser's state, it is all that a resume needs."""

    step: int = 0
    steps: int = 0
    drawn: dict[str, int] = field(default_factory=dict)
    steps_without_signal: int = 0
    steps_at_the_top: int = 0
    lowest: float = math.inf
    highest: float = -math.inf
    ended: str | None = None


def run_training(session: Session) -> Result:
    check_start(session.settings, session.start)
    check_grpo(session.settings)
    splits = training_splits(session)
    if epochs := session.settings.train.num_train_epochs:
        steps = math.ceil(epochs * len(splits.train) / session.settings.train.groups_per_step)
        session.amend({"train.steps": steps, "train.num_train_epochs": None})
    session.note(steps_per_epoch=len(splits.train) / session.settings.train.groups_per_step)
    position = Trainer(session, splits).train()
    result = {"steps": position.step, "ended": position.ended or "finished", **final_test(session, splits.test)}
    unscored = count_unscored(session.home, session.run.name)
    if position.ended == "solved" and unscored:
        result["ended"] = "finished"
        log.warning(
            f"Training ended after {position.step} steps, as the scored episodes tie at the top. "
            f"It is not called solved, since {unscored} of its episodes are unscored."
        )
    if position.steps_without_signal == position.step and not position.ended and not position.steps_at_the_top:
        log.warning("No group had signal in any step, so the policy has learnt nothing from its rewards.")
    if position.ended == "stalled":
        groups = position.steps_without_signal * session.settings.train.groups_per_step
        raise RunError(
            f"0 of {groups} groups have signal in the last {position.steps_without_signal} steps: each group's rewards "
            f"tie, so there is nothing to learn from.\n{_cure_for_ties(session, unscored)} "
            f"The checkpoint and its test are kept: grpoctl show {session.run.name}"
        )
    return result


def _cure_for_ties(session: Session, unscored: int) -> str:
    cure = (
        "Give partial credit, raise --temperature or --num-generations, add a --teacher, "
        "or warm-start with `grpoctl sft`."
    )
    if unscored:
        return f"{unscored} episodes are unscored: for a wrong answer, return 0 and not None. {cure}"
    return cure if session.successes.defined else f"If they tie at the top, say so with --success 'NAME>=X'. {cure}"


class Trainer:
    def __init__(self, session: Session, splits: Splits) -> None:
        self.session, self.splits = session, splits
        self.stored, self.stored_off_policy = stored_groups(session, splits.train)
        self.settings = settings = session.settings
        self.curriculum = Curriculum(splits.train, settings.curriculum, settings.run.seed)
        session.load(session.start.folder, trainable=True)
        state, self.everywhere = latest_state(session), session.replica.everywhere
        self.everywhere(Replica.prepare, settings, state)
        self.at = Position(**read_position(state)) if state else Position()

    def train(self) -> Position:
        steps = self.settings.train.steps
        if self.at.step == 0:
            validate(self.session, self.splits.val, 0)
        self.session.report("Training", self.at.step, steps)
        while self.at.steps < steps or not (self.at.ended or self.at.step == steps):
            if self.at.ended:  # It ended early, and has been given more steps since.
                self.at = replace(self.at, ended=None, steps_without_signal=0, steps_at_the_top=0)
            step = self.at.step = self.at.step + 1
            self.at.steps = horizon(self.session, step)
            metrics = self.take_step(step)
            self.session.record(step, metrics)
            self.session.report("Training", step, steps, metrics)
            last = step == self.at.steps or self.at.ended
            wanted = last or due(step, self.settings.eval.eval_steps)
            validated = wanted and validate(self.session, self.splits.val, step)
            if last or validated or due(step, self.settings.checkpoint.save_steps):
                save(self.session, step, self.everywhere(Replica.state), asdict(self.at))
        return self.at

    def take_step(self, step: int) -> dict[str, float]:
        began = time.perf_counter()
        if not has_metric(self.session.home, self.session.run.name, step, "loss"):  # Else it was trained as it is.
            self.session.episodes.reopen_errors(step, "train")
        past = read_metrics(self.session.home, self.session.run.name, step - self.settings.curriculum.window)
        shares = self.curriculum.shares(step, self.at.steps, past)
        withdrawn = self.session.successes.withdrawn
        taken = self._take_stored(step)
        first = taken or self._play(step, shares, self.settings.train.groups_per_step, [])
        groups, played = (first, first) if taken else self._refill(step, shares, first)
        if self.session.successes.withdrawn != withdrawn:
            first, groups = self._as_stored(first), self._as_stored(groups)
        sampled = time.perf_counter()
        rate = schedules.learning_rate(self.settings.train, step, self.at.steps)
        beta = schedules.beta(self.settings.grpo, step, self.at.steps)
        seed = derive_seed(self.settings.run.seed, "update", step)
        off_policy = bool(taken) and (step > 1 or self.stored_off_policy)
        batch = [list(map(self._tokenised, group)) for group in self._shuffled(groups, seed)]
        learnt = self.everywhere(Replica.update, batch, rate, beta, off_policy, seed)
        self._watch(groups)
        tokens = sum(episode.reply_tokens for group in played for episode in group)
        return {
            **policy_metrics(first),  # Refills would favour middling tasks.
            **level_metrics(self.curriculum, shares, self.at.drawn, played),
            **learnt,
            "learning_rate": rate,
            "beta": beta,
            "groups": len(groups),
            "groups_with_signal": sum(map(group_has_signal, groups)),
            "tokens_per_second": tokens / (time.perf_counter() - began),
            "rollout_seconds": sampled - began,
            "step_seconds": time.perf_counter() - began,
        }

    def _take_stored(self, step: int) -> Groups:
        size, groups = self.settings.train.groups_per_step, []
        for index, group in enumerate(self.stored[(step - 1) * size : step * size]):
            decided = self.session.successes.decided(group, self.settings.train.from_run or "")
            groups.append([replace(episode, step=step, split="train", group=index) for episode in decided])
            self.session.episodes.add(*groups[-1])
        return groups

    def _as_stored(self, groups: Groups) -> Groups:
        return [self.session.episodes.group(group[0].step, "train", group[0].group) for group in groups]

    def _play(self, step: int, shares: Sequence[float], count: int, earlier: Groups) -> Groups:
        rollout, teacher = self.settings.rollout, self.settings.teacher
        size, taught = rollout.num_generations, bool(teacher.policy) and step <= (teacher.steps or step)
        draws = Counter(group[0].task.id for group in earlier)
        groups = []
        for index in range(len(earlier), len(earlier) + count):
            task = self.curriculum.draw(shares, self.at.drawn)
            groups.append(Group(index, task, range(draws[task.id] * size, (draws[task.id] + 1) * size), taught))
            draws[task.id] += 1
        ended = self.session.play(groups, step, "train", rollout.temperature, "Playing", vital=not earlier)
        return sorted(ended, key=lambda group: group[0].group)

    def _refill(self, step: int, shares: Sequence[float], groups: Groups) -> tuple[Groups, Groups]:
        """Dynamic sampling (DAPO): new tasks take the place of groups that tied. Gives those kept, and all played."""
        played = list(groups)
        for _ in range(self.settings.grpo.refill_rounds):
            useful = [group for group in groups if group_has_signal(group)]
            if len(useful) == len(groups):
                break
            fresh = self._play(step, shares, len(groups) - len(useful), played)
            played, groups = played + fresh, useful + fresh
        return groups, played

    def _tokenised(self, episode: Episode) -> Episode:
        """A teacher wrote text, which becomes the tokens that the policy would have seen and sampled."""
        if not episode.teacher or episode.reward is None:
            return episode
        episode = with_tokens(episode, self.session.chat)
        if all(len(ids) <= self.session.chat.max_context for ids, _ in episode.contexts()):
            return episode
        log.warning("A teacher's episode is too long for the policy's context, so it counts only in the baseline.")
        return replace(episode, turns=())

    def _shuffled(self, groups: Groups, seed: int) -> Groups:
        if not self.settings.reward.shuffle:
            return groups
        stream = random.Random(seed)
        scored = [[episode for episode in group if episode.reward is not None] for group in groups]
        return [
            [replace(e, reward=other.reward) for e, other in zip(group, stream.sample(group, len(group)), strict=True)]
            for group in scored
        ]

    def _watch(self, groups: Groups) -> None:
        """End the run once there has long been nothing to learn."""
        at = self.at
        episodes = [episode for group in groups for episode in group]
        rewards = [episode.reward for episode in episodes if episode.reward is not None]
        at.lowest, at.highest = min([at.lowest, *rewards]), max([at.highest, *rewards])
        top = self.session.successes.at_the_top(episodes, at.lowest, at.highest)
        tied = not any(map(group_has_signal, groups))
        at.steps_without_signal = at.steps_without_signal + 1 if tied else 0
        at.steps_at_the_top = at.steps_at_the_top + 1 if tied and top else 0
        if at.steps_at_the_top >= min(SOLVED_AFTER, self.settings.grpo.patience):
            at.ended = "solved"
        elif at.steps_without_signal >= self.settings.grpo.patience:
            at.ended = "solved" if top else "stalled"


def validate(session: Session, tasks: Sequence[Task], step: int) -> bool:
    if not tasks:
        return False
    metrics = as_metrics(evaluate(session, tasks, step, "val", "Validating"), "val/")
    chosen = session.settings.checkpoint.metric_for_best_model
    if step == 0 and validation_metric(chosen) not in metrics:
        parts = [name.removeprefix("val/reward/") for name in metrics if name.startswith("val/reward/")]
        cure = "Define it with --success 'NAME>=X'." if chosen == "success" else f"It has: {['reward', *parts]}"
        raise UsageError(f"Validation gives no {chosen!r} to pick the best checkpoint by. {cure}")
    session.record(step, metrics)
    session.report("Validation", step, session.settings.train.steps, metrics)
    return True


def horizon(session: Session, step: int) -> int:
    """The run's length when `step` was first taken, so that extending a run never changes its past."""
    earlier = [steps for until, steps in session.run.provenance.get("horizons", []) if step <= until]
    return int(earlier[0]) if earlier else session.settings.train.steps


def due(step: int, every: int) -> bool:
    return bool(every) and step % every == 0
