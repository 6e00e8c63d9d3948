"""GRPO and its variants: favour the episodes that beat their group, and with distillation another model's tokens."""

import math
import statistics
import warnings
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import chain

import torch
from torch import Tensor

from ...core.episode import Episode, source_of
from ...core.mixture import Name, by_source
from ...core.settings import GrpoSettings, RolloutSettings, TeacherSettings
from ...models.transfer import send
from .. import losses
from ..advantages import advantages
from ..batches import Example
from ..learner import Advantages, Learner, Objective, Plan, Results
from ..scoring import Scores

# A lag is corrected for by a capped weight. Clipping against the sampler's log-probs instead would drop the tokens that
# the last step already moved, and leave the ratio unbounded where the advantage is negative.
LAG_CAP = 2.0
NOTHING_FINISHED = (
    "No episode of a step finished, so grpo.mask_truncated_completions left nothing to train on. "
    "Raise --max-new-tokens or --max-turns."
)


@dataclass(frozen=True)
class GrpoData:
    """A step's graded groups, the same in every process.

    `off_policy`: other weights than these played them. `lagged`: these did, before their latest step.
    `distill` is distillation's share of the loss, and `scores` are the log-probs that its source gives.
    """

    groups: Sequence[Sequence[Episode]]
    beta: float = 0.0
    off_policy: bool = False
    lagged: bool = False
    distill: float = 0.0
    scores: Scores = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class Sample(Example):
    """An episode, with the sampler's log-probs of its tokens and any `scores`. One that is masked has no rows."""

    sampled: Tensor
    advantage: float
    teacher: bool
    scores: Tensor | None = None
    source: Name = None


class Grpo(Objective[GrpoData]):
    grouped = True

    def __init__(self, settings: GrpoSettings, rollout: RolloutSettings, teacher: TeacherSettings) -> None:
        self.settings, self.teacher_weight, self.temperature = settings, teacher.weight, rollout.temperature
        self.max_length = rollout.max_new_tokens * rollout.max_turns

    def plan(self, data: GrpoData, learner: Learner[GrpoData]) -> Plan[Sample]:
        batch = GrpoBatch(self, data, learner)
        mini_batches = batch.mini_batches * self.settings.num_iterations
        return Plan(mini_batches, batch.loss, batch.metrics, batch.advantages, _merit)


class GrpoBatch:
    """A step's samples, with the log-probs that stay fixed through its updates and what is measured on the way."""

    def __init__(self, objective: Grpo, data: GrpoData, learner: Learner[GrpoData]) -> None:
        self._objective, self._settings, self._data, self._team = objective, objective.settings, data, learner.team
        self._optimiser = learner.optimiser
        # By optimiser step and sample, so that a pass which is tried again replaces what it had measured.
        self._per_token: defaultdict[str, dict[tuple[int, Sample], Tensor]] = defaultdict(dict)
        self._first_steps: dict[Sample, int] = {}  # Of those whose `old` comes from an update's own pass.
        self.samples, self.advantages = _samples(data, self._settings, learner.policy.network.device)
        self._groups = len({sample.group for sample in self.samples})
        count, lengths = min(self._settings.mini_batches, self._groups), [sample.tokens for sample in self.samples]
        weights = losses.token_weights(lengths, self._settings.loss_type, objective.max_length, count)
        self._weights = dict(zip(self.samples, weights, strict=True))
        if self._settings.balance_sources:
            self._weights = _balanced(self._weights)
        whole = [[sample for sample in self.samples if sample.group % count == index] for index in range(count)]
        self.mini_batches = [learner.own_share(self.needed(part)) for part in whole if any(s.tokens for s in part)]

        with_ratios = [[sample for sample in part if not sample.teacher] for part in self.mini_batches]
        in_order = sorted((sample for part in with_ratios for sample in part), key=lambda sample: sample.group)
        self.reference = learner.reference_logprobs(in_order) if data.beta else {}
        if data.off_policy:
            self.old = {sample: sample.sampled for sample in in_order}
        else:  # The first update reads its own from the pass that it makes anyway.
            self.old = learner.logprobs([sample for part in with_ratios[1:] for sample in part])

    def needed(self, samples: Sequence[Sample]) -> list[Sample]:
        """Those that have a gradient. Without a KL term or distillation, an advantage of 0 gives exactly none."""
        always = self._data.beta or self._data.distill
        return [s for s in samples if s.tokens and (s.advantage > 0 if s.teacher else s.advantage or always)]

    def loss(self, sample: Sample, logprobs: Tensor) -> Tensor:
        return self._token_losses(sample, logprobs).sum() * self._weights[sample]

    def _token_losses(self, sample: Sample, logprobs: Tensor) -> Tensor:
        step, distill = self._optimiser.steps, self._data.distill
        if sample.teacher:
            self._per_token["teacher/loss"][step, sample] = -logprobs.detach()
            return losses.teacher_loss(logprobs, sample.advantage, self._objective.teacher_weight * (1 - distill))
        if sample not in self.old or self._first_steps.get(sample) == step:
            self.old[sample], self._first_steps[sample] = logprobs.detach(), step
            self._per_token["lag_gap" if self._data.lagged else "sampler_gap"][step, sample] = (
                self.old[sample] - sample.sampled
            ).abs()
        old = self.old[sample]
        loss, clipped = losses.policy_loss(logprobs, old, sample.advantage, self._settings)
        self._per_token["clipped"][step, sample] = clipped
        if sample.scores is not None:
            divergence = losses.distillation_loss(logprobs, old, sample.scores)
            self._per_token["distill/kl"][step, sample] = divergence.detach()
            loss = (1 - distill) * loss + distill * divergence
        if cap := self._settings.importance_sampling_cap or (self._data.lagged and LAG_CAP):
            loss = loss * losses.sampler_correction(old, sample.sampled, cap)
        if self._data.beta:
            kl = losses.kl_estimate(logprobs, self.reference[sample])
            if self._settings.use_bias_correction_kl:
                kl = kl * losses.ratio(logprobs - old)
            self._per_token["kl"][step, sample] = kl.detach()
            loss = loss + self._data.beta * kl
        return loss

    def metrics(self, results: Results) -> dict[str, float]:
        """Sum the step up over all processes, and warn of updates that did not happen."""
        applied = [(loss, norm) for loss, norm in results if norm is not None]
        if len(applied) < len(results):
            warnings.warn("An update was skipped, because its gradient was not finite (skipped_updates).", stacklevel=1)
        if self.samples and not self.mini_batches and self._settings.mask_truncated_completions:
            warnings.warn(NOTHING_FINISHED, stacklevel=1)
        joined = {name: torch.cat([*values.values()]) for name, values in self._per_token.items()}
        sums = {name: (float(values.float().sum()), len(values)) for name, values in joined.items()}
        measured = self._team.gather(sums)
        return {
            "loss": statistics.fmean([loss for loss, _ in applied] or [0.0]),
            "grad_norm": statistics.fmean([norm for _, norm in applied] or [0.0]),
            "updates": len(applied),
            "skipped_updates": len(results) - len(applied),
            "groups_dropped": len(self._data.groups) - self._groups,
            **{name: _mean([own[name] for own in measured if name in own]) for own in measured for name in own},
        }


def _balanced(weights: dict[Sample, float]) -> dict[Sample, float]:
    """Share the step's whole weight out among its sources by their numbers of groups, however long their episodes."""
    sources = by_source(weights, lambda sample: sample.source)
    held = {name: math.fsum(weights[s] * s.tokens for s in own) for name, own in sources.items()}
    groups = {name: len({sample.group for sample in sources[name]}) for name in held if held[name]}
    factors = {name: count / sum(groups.values()) * (sum(held.values()) / held[name]) for name, count in groups.items()}
    return {sample: weight * factors.get(sample.source, 1.0) for sample, weight in weights.items()}


def _merit(sample: Sample) -> float:
    """Distillation may rightly make a group's best episode much less likely, so the guard does not watch over it."""
    return sample.advantage if sample.scores is None else 0.0


def _samples(data: GrpoData, settings: GrpoSettings, device: torch.device) -> tuple[list[Sample], Advantages]:
    """Make a sample of each episode that has an advantage, or scores to distil."""
    by_episode = _advantages(data.groups, settings) if data.distill < 1 else {}
    known = by_episode.keys() | data.scores.keys()
    groups = [[episode for episode in group if (episode.group, episode.sample) in known] for group in data.groups]
    samples = []
    for index, group in enumerate(filter(None, groups)):
        for episode in group:
            key = episode.group, episode.sample
            masked = settings.mask_truncated_completions and episode.outcome != "finished"
            rows = [] if masked else [*episode.contexts()]
            sampled = send([logprob for turn in episode.turns for logprob in turn.logprobs], device)
            scores = send(data.scores[key], device) if key in data.scores else None
            advantage = by_episode.get(key, 0.0)
            samples.append(Sample(index, rows, sampled, advantage, episode.teacher, scores, source_of(group)))
    return samples, by_episode


def _advantages(groups: Sequence[Sequence[Episode]], settings: GrpoSettings) -> Advantages:
    """Episodes with no reward have none, nor have those of a group with under two rewards."""
    scored = [[episode for episode in group if episode.reward is not None] for group in groups]
    scored = [group for group in scored if len(group) > 1]
    found: dict[tuple[int, int], float] = {}
    for batch in by_source(scored, source_of).values() if settings.balance_sources else [scored]:
        rewards = [[episode.reward or 0.0 for episode in group] for group in batch]
        values = advantages(rewards, settings.advantage, settings.scale_rewards)
        found |= zip(((e.group, e.sample) for group in batch for e in group), chain(*values), strict=True)
    return found


def _mean(sums: Sequence[tuple[float, int]]) -> float:
    return sum(total for total, _ in sums) / sum(count for _, count in sums)
