"""GRPO and its variants: favour the episodes that beat their group."""

import statistics
import warnings
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ...core.episode import Episode
from ...core.settings import GrpoSettings, RolloutSettings, TeacherSettings
from ...models.transfer import send
from .. import losses
from ..advantages import advantages
from ..batches import Example
from ..learner import Advantages, Learner, Objective, Plan, Results

LAG_CAP = 2.0
NOTHING_FINISHED = (
    "No episode of a step finished, so grpo.mask_truncated_completions left nothing to train on. "
    "Raise --max-new-tokens or --max-turns."
)


@dataclass(frozen=True)
class GrpoData:
    """A step's graded groups, the same in every process.

    `off_policy`: other weights than these played them. `lagged`: these did, before their latest step.
    """

    groups: Sequence[Sequence[Episode]]
    beta: float = 0.0
    off_policy: bool = False
    lagged: bool = False


@dataclass(frozen=True, eq=False)
class Sample(Example):
    """An episode, with the sampler's log-probs of its tokens. One that is masked has no rows."""

    sampled: Tensor
    advantage: float
    teacher: bool


class Grpo(Objective[GrpoData]):
    grouped = True

    def __init__(self, settings: GrpoSettings, rollout: RolloutSettings, teacher: TeacherSettings) -> None:
        self.settings, self.teacher_weight, self.temperature = settings, teacher.weight, rollout.temperature
        self.max_length = rollout.max_new_tokens * rollout.max_turns

    def plan(self, data: GrpoData, learner: Learner[GrpoData]) -> Plan[Sample]:
        batch = GrpoBatch(self, data, learner)
        mini_batches = batch.mini_batches * self.settings.num_iterations
        return Plan(mini_batches, batch.loss, batch.metrics, batch.advantages, lambda sample: sample.advantage)


class GrpoBatch:
    """A step's samples, with the log-probs that stay fixed through its updates and what is measured on the way."""

    def __init__(self, objective: Grpo, data: GrpoData, learner: Learner[GrpoData]) -> None:
        self._objective, self._settings, self._data, self._team = objective, objective.settings, data, learner.team
        self._optimiser = learner.optimiser
        # By optimiser step and sample, so that a pass which is tried again replaces what it had measured.
        self._per_token: defaultdict[str, dict[tuple[int, Sample], Tensor]] = defaultdict(dict)
        self._first_steps: dict[Sample, int] = {}  # Of those whose `old` comes from an update's own pass.
        self.samples, self.advantages = _samples(data.groups, self._settings, learner.policy.network.device)
        self._groups = len({sample.group for sample in self.samples})
        count, lengths = min(self._settings.mini_batches, self._groups), [sample.tokens for sample in self.samples]
        weights = losses.token_weights(lengths, self._settings.loss_type, objective.max_length, count)
        self._weights = dict(zip(self.samples, weights, strict=True))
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
        """Those that have a gradient. Without a KL term, an advantage of 0 gives exactly none."""
        return [s for s in samples if s.tokens and (s.advantage > 0 if s.teacher else s.advantage or self._data.beta)]

    def loss(self, sample: Sample, logprobs: Tensor) -> Tensor:
        return self._token_losses(sample, logprobs).sum() * self._weights[sample]

    def _token_losses(self, sample: Sample, logprobs: Tensor) -> Tensor:
        step = self._optimiser.steps
        if sample.teacher:
            self._per_token["teacher/loss"][step, sample] = -logprobs.detach()
            return losses.teacher_loss(logprobs, sample.advantage, self._objective.teacher_weight)
        if sample not in self.old or self._first_steps.get(sample) == step:
            self.old[sample], self._first_steps[sample] = logprobs.detach(), step
            self._per_token["lag_gap" if self._data.lagged else "sampler_gap"][step, sample] = (
                self.old[sample] - sample.sampled
            ).abs()
        old = self.old[sample]
        loss, clipped = losses.policy_loss(logprobs, old, sample.advantage, self._settings)
        self._per_token["clipped"][step, sample] = clipped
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


def _samples(
    groups: Sequence[Sequence[Episode]], settings: GrpoSettings, device: torch.device
) -> tuple[list[Sample], Advantages]:
    """Give each episode its advantage. Those with no reward are left out, as are groups with under two rewards."""
    scored = [[episode for episode in group if episode.reward is not None] for group in groups]
    scored = [group for group in scored if len(group) > 1]
    rewards = [[episode.reward or 0.0 for episode in group] for group in scored]
    values = advantages(rewards, settings.advantage, settings.scale_rewards)
    samples, by_episode = [], {}
    for index, group in enumerate(scored):
        for episode, advantage in zip(group, values[index], strict=True):
            masked = settings.mask_truncated_completions and episode.outcome != "finished"
            sampled = send([logprob for turn in episode.turns for logprob in turn.logprobs], device)
            samples.append(Sample(index, [] if masked else [*episode.contexts()], sampled, advantage, episode.teacher))
            by_episode[episode.group, episode.sample] = advantage
    return samples, by_episode


def _mean(sums: Sequence[tuple[float, int]]) -> float:
    return sum(total for total, _ in sums) / sum(count for _, count in sums)
