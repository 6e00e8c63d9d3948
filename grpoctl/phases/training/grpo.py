"""`train`: GRPO's batches for the training loop, and what the run says when it has ended."""

import math
import random
import time
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace

from ...core.episode import Episode
from ...core.errors import RunError, UsageError
from ...core.mixture import about_source, longest_source, metric_prefix, metrics_of
from ...core.progress import log
from ...core.seeds import derive_seed
from ...learning import schedules
from ...learning.objectives.grpo import Grpo, GrpoData
from ...learning.scoring import score
from ...registry.grades import count_unscored
from ...registry.metrics import read_metrics
from ...session.data.warm_start_tokens import with_tokens
from ...session.run_log import RunLog
from ...session.session import Result, Session
from ...session.states import Position
from ...session.successes import Successes
from ...session.weights import Weights
from ..inspection.diagnosing import findings
from .checkpoints import Checkpoints
from .drawing import Drawing
from .final_test import final_test
from .loop import train
from .sources import Batch, FreshGroups, Groups, GroupSource, Source, StoredGroups
from .splits import training_splits
from .steering import Steering
from .step_ahead import StepAhead
from .step_metrics import curriculum_metrics, policy_metrics, signal_metrics
from .stopping import Stopping
from .stored_groups import stored_groups
from .trainability import check_grpo, check_start


def run_training(session: Session, until: int | None = None) -> Result:
    """With `until`, one of the pauses that a sweep gave the run, it stops after that step and plays no test."""
    run_log, sources, weights, rollouts = session
    check_start(run_log.settings, weights.start)
    check_grpo(run_log.settings)
    splits, size = training_splits(run_log, sources), run_log.settings.train.groups_per_step
    if until and not splits.val:
        raise UsageError("A sweep picks by reward on val, and there is none. Give --holdout above 0, or --eval-data.")
    if epochs := run_log.settings.train.num_train_epochs:
        run_log.amend({"train.steps": math.ceil(epochs * len(splits.train) / size), "train.num_train_epochs": None})
    run_log.note(steps_per_epoch=len(splits.train) / size)
    settings, successes = run_log.settings, rollouts.successes
    stored, by_another_policy = stored_groups(run_log, splits.train)
    drawing = Drawing(settings, splits.train)
    foreign = len(stored) if by_another_policy else 0
    steering = Steering(run_log, splits.train, foreign) if settings.curriculum.kind == "history" else None
    fresh = FreshGroups(settings, drawing, rollouts, steering)
    groups = StoredGroups(run_log, successes, stored, by_another_policy, fresh)
    batches = GrpoBatches(run_log, groups, drawing, steering, successes, weights)
    source = StepAhead(batches, weights) if settings.train.lag else batches
    objective = Grpo(settings.grpo, longest_source(settings).rollout, settings.teacher)
    patience, steered = settings.grpo.patience, steering.tied_steps if steering else 0
    # Ties do not end a run that distils.
    stopping = None if settings.distill.share else Stopping(patience, successes, steered, drawing.round)
    if settings.distill.share == 1 and len(successes.rewardless) < len(sources):
        log.info("Only distillation trains, and the reward evaluates. To train on both: --set distill.weight=0.5")
    at = train(run_log, objective, source, Checkpoints(run_log, weights, rollouts, splits.val), stopping, until)
    if until:
        return {"steps": at.step, "ended": at.ended and _ending(run_log, at, successes.defined), "paused": True}
    tested = final_test(run_log, weights, rollouts, splits.test)
    return {"steps": at.step, "ended": _ending(run_log, at, successes.defined), **tested}


@dataclass(frozen=True)
class GrpoBatches(Source):
    """A `Source` that makes each step's batch, and its metrics, of the groups that `source` gives."""

    run_log: RunLog
    source: GroupSource
    drawing: Drawing
    steering: Steering | None
    successes: Successes
    weights: Weights

    def batch(self, at: Position, before: Mapping[str, float] | None = None) -> Batch:
        """`before` has the metrics of the previous step's batch, if that step is still training."""
        run_log, settings, began = self.run_log, self.run_log.settings, time.perf_counter()
        # Else it was trained as it is, or the next step's tasks were drawn from it.
        if not run_log.has(at.step, "loss") and run_log.episodes.last_step() <= at.step:
            run_log.episodes.reopen_errors(at.step, "train")
        past = read_metrics(run_log.home, run_log.name, at.step - self.drawing.window)
        for name, value in (before or {}).items():
            past[name] = sorted(({at.step - 1: value} | dict(past.get(name, []))).items())
        shares, withdrawn = self.drawing.shares(at, past), self.successes.withdrawn
        kept, played, off_policy = self.source.groups(at, shares)
        if self.successes.withdrawn != withdrawn:
            kept, played = ([run_log.episodes.group(at.step, "train", g[0].group) for g in gs] for gs in (kept, played))
        seconds, beta = time.perf_counter() - began, schedules.beta(settings.grpo, at.step, at.steps)
        metrics = {
            **policy_metrics(played[: len(kept)], run_log.run.weights),  # Refills would favour middling tasks.
            **curriculum_metrics(self.drawing, shares, at, played),
            **(self.steering.metrics(at, played) if self.steering else {}),
            "beta": beta,
            **signal_metrics(kept),
            "rollout_seconds": seconds,
        }
        scored = _shuffled(kept, derive_seed(settings.run.seed, "update", at.step)) if settings.reward.shuffle else kept
        data = GrpoData([list(map(self._tokenised, group)) for group in scored], beta, off_policy)
        if self.weights.scorer:
            began, scores = time.perf_counter(), score(self.weights.scorer, kept)
            data = replace(data, distill=settings.distill.share, scores=scores)
            metrics["distill/seconds"] = time.perf_counter() - began
        for source in self.successes.rewardless:  # Having no reward is then no fault.
            for key in {"unscored", f"{metric_prefix(source)}unscored"}:
                metrics.pop(key, None)
        return Batch(data, metrics, kept, sum(episode.reply_tokens for group in played for episode in group))

    def _tokenised(self, episode: Episode) -> Episode:
        """Turn a teacher's text into the tokens that the policy would have seen and sampled."""
        if not episode.teacher or episode.reward is None:
            return episode
        episode = with_tokens(episode, chat := self.weights.load_chat(episode.task.source_name))
        if all(len(ids) <= chat.max_context for ids, _ in episode.contexts()):
            return episode
        log.warning("A teacher's episode is too long for the policy's context, so it counts only in the baseline.")
        return replace(episode, turns=())


def _shuffled(groups: Groups, seed: int) -> Groups:
    stream = random.Random(seed)
    scored = [[episode for episode in group if episode.reward is not None] for group in groups]
    return [
        [replace(e, reward=other.reward) for e, other in zip(group, stream.sample(group, len(group)), strict=True)]
        + [episode for episode in whole if episode.reward is None]
        for group, whole in zip(scored, groups, strict=True)
    ]


def _ending(run_log: RunLog, at: Position, success_defined: bool) -> str:
    """Say how training ended. A run that stalled fails here, once its test is stored."""
    unscored = count_unscored(run_log.home, run_log.name)
    if at.ended == "solved" and unscored:
        log.warning(
            f"Training ended after {at.step} steps, as the scored episodes tie at the top. "
            f"It is not called solved, since {unscored} of its episodes are unscored."
        )
        return "finished"
    if at.steps_without_signal == at.step and not at.ended and not at.steps_at_the_top:
        log.warning("No group had signal in any step, so the policy has learnt nothing from its rewards.")
    elif not at.ended and not run_log.settings.distill.share:
        _warn_of_idle_sources(run_log)
    if at.ended == "stalled":
        groups = at.steps_without_signal * run_log.settings.train.groups_per_step
        found = {finding["name"]: finding for finding in findings(run_log.home, run_log.run)}.get("collapse")
        cure = f"{found['evidence']} {found['cure']}" if found else _cure_for_ties(unscored, success_defined)
        raise RunError(
            f"0 of {groups} groups have signal in the last {at.steps_without_signal} steps: each group's rewards "
            f"tie, so there is nothing to learn from.\n{cure} "
            f"The checkpoint and any test are kept: grpoctl show {run_log.name}"
        )
    return at.ended or "finished"


def _warn_of_idle_sources(run_log: RunLog) -> None:
    """The other sources' progress would hide one that taught little or nothing."""
    metrics = read_metrics(run_log.home, run_log.name)
    for name in (name for name, weight in run_log.run.weights.items() if weight):
        total = Counter({key: sum(value for _, value in series) for key, series in metrics_of(metrics, name).items()})
        if not total["groups"]:
            said = "Its weight is so small that no step drew from it. Raise that, or --steps."
        elif total["errors"] > total["scored"]:
            said = f"{total['errors']:.0f} of its episodes ended in an error. See: grpoctl show {run_log.name} --errors"
        elif not total["groups_with_signal"]:
            said = f"None of its {total['groups']:.0f} groups had signal, so the policy has learnt nothing from it."
        else:
            continue
        log.warning(about_source(name, said))


def _cure_for_ties(unscored: int, success_defined: bool) -> str:
    cure = (
        "Give partial credit, raise --temperature or --num-generations, add a --teacher or --distill-from, "
        "or warm-start with `grpoctl sft`."
    )
    if unscored:
        return f"{unscored} episodes are unscored: for a wrong answer, return 0 and not None. {cure}"
    return cure if success_defined else f"If they tie at the top, say so with --success 'NAME>=X'. {cure}"
