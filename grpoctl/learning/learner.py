"""The update: from a step's graded groups to new weights."""

import statistics
import warnings
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ..core.episode import Episode
from ..core.settings import GrpoSettings, TeacherSettings, TrainSettings
from ..models.policy import Policy
from . import losses
from .advantages import advantages
from .batches import Example, micro_batches
from .optimiser import Optimiser

DEFAULT_TOKENS = {"cpu": 640, "cuda": 8192}
NOTHING_FINISHED = (
    "No episode of a step finished, so grpo.mask_truncated_completions left nothing to train on. "
    "Raise --max-new-tokens or --max-turns."
)


@dataclass
class Batch:
    """One step's examples, with the log-probs that stay fixed through its updates and what was measured on the way."""

    examples: list[Example]
    beta: float
    weights: dict[Example, float] = field(default_factory=dict)
    old: dict[Example, Tensor] = field(default_factory=dict)
    reference: dict[Example, Tensor] = field(default_factory=dict)
    per_token: defaultdict[str, list[Tensor]] = field(default_factory=lambda: defaultdict(list))

    def needed(self, examples: Sequence[Example]) -> list[Example]:
        """Without a KL term, an advantage of 0 gives a gradient of exactly 0, so it need not be computed."""
        return [e for e in examples if e.sampled and (e.advantage > 0 if e.taught else e.advantage or self.beta)]

    def needed_own(self, examples: Sequence[Example]) -> list[Example]:
        """Those with a ratio and a KL term."""
        return [example for example in self.needed(examples) if not example.taught]


class Learner:
    """`temperature` is the sampler's. `max_length` is the most tokens an episode can have, `dr_grpo`'s divisor."""

    def __init__(
        self,
        policy: Policy,
        grpo: GrpoSettings,
        train: TrainSettings,
        temperature: float,
        max_length: int,
        teacher: TeacherSettings | None = None,
    ) -> None:
        self._teacher = teacher or TeacherSettings()
        self.policy, self._grpo, self._budget = policy, grpo, train.micro_batch_tokens
        self._temperature, self._max_length = temperature, max_length
        self.optimiser = Optimiser(policy, train)
        if train.gradient_checkpointing:
            policy.enable_gradient_checkpointing()

    def update(
        self,
        groups: Sequence[Sequence[Episode]],
        learning_rate: float,
        beta: float,
        off_policy: bool = False,
        seed: int = 0,
    ) -> dict[str, float]:
        """Learn from the groups and give the metrics. `off_policy`: other weights than these played them."""
        torch.manual_seed(seed)  # For LoRA dropout.
        batch = self.prepare(groups, beta, off_policy)
        places = sorted({example.group for example in batch.examples})
        shares = [places[index :: self._grpo.mini_batches] for index in range(self._grpo.mini_batches)]
        mini_batches = [[example for example in batch.examples if example.group in share] for share in shares]
        mini_batches = [examples for examples in mini_batches if any(example.sampled for example in examples)]
        if not off_policy:  # The first update reads its own from the pass that it makes anyway.
            with torch.no_grad():
                batch.old |= self._logprobs(batch.needed_own([e for later in mini_batches[1:] for e in later]))
        results = [
            (self.accumulate(batch, examples), self.optimiser.step(learning_rate))
            for examples in mini_batches * self._grpo.num_iterations
        ]
        applied = [(loss, norm) for loss, norm in results if norm is not None]
        if len(applied) < len(results):
            warnings.warn("An update was skipped, because its gradient was not finite (skipped_updates).", stacklevel=1)
        if batch.examples and not results and self._grpo.mask_truncated_completions:
            warnings.warn(NOTHING_FINISHED, stacklevel=1)
        return {
            "loss": statistics.fmean([loss for loss, _ in applied] or [0.0]),
            "grad_norm": statistics.fmean([norm for _, norm in applied] or [0.0]),
            "updates": len(applied),
            "skipped_updates": len(results) - len(applied),
            "groups_dropped": len(groups) - len(places),
            **{name: float(torch.cat(values).float().mean()) for name, values in batch.per_token.items()},
        }

    def prepare(self, groups: Sequence[Sequence[Episode]], beta: float, off_policy: bool = False) -> Batch:
        """Leave out what has no reward, and groups with under two rewards; then advantages and the reference pass."""
        scored = [[episode for episode in group if episode.reward is not None] for group in groups]
        scored = [group for group in scored if len(group) > 1]
        rewards = [[episode.reward or 0.0 for episode in group] for group in scored]
        values = advantages(rewards, self._grpo.advantage, self._grpo.scale_rewards)
        batch = Batch([], beta)
        for place, group in enumerate(scored):
            for episode, advantage in zip(group, values[place], strict=True):
                if self._grpo.mask_truncated_completions and episode.outcome != "finished":
                    batch.examples.append(Example(place, [], [], advantage))
                elif episode.teacher:
                    rows, counted = list(episode.contexts()), [0.0] * episode.reply_tokens
                    batch.examples.append(Example(place, rows, counted, advantage, taught=True))
                else:
                    sampled = [logprob for turn in episode.turns for logprob in turn.logprobs]
                    batch.examples.append(Example(place, list(episode.contexts()), sampled, advantage))
        lengths, updates = [len(e.sampled) for e in batch.examples], min(self._grpo.mini_batches, len(scored))
        weights = losses.token_weights(lengths, self._grpo.loss_type, self._max_length, updates)
        batch.weights = dict(zip(batch.examples, weights, strict=True))
        if off_policy:
            batch.old = {example: self._sampled(example) for example in batch.examples}
        if beta:
            with self.policy.reference():
                batch.reference = self._logprobs(batch.needed_own(batch.examples))
        return batch

    def accumulate(self, batch: Batch, examples: Sequence[Example]) -> float:
        """Add one update's gradient to the parameters, a micro-batch at a time, and give its loss."""
        total = 0.0
        with self.policy.training():
            for micro_batch in self._micro_batches(batch.needed(examples)):
                terms = [
                    self._token_losses(batch, example, logprobs).sum() * batch.weights[example]
                    for example, logprobs in self._forward(micro_batch).items()
                ]
                loss = torch.stack(terms).sum()
                self.optimiser.backward(loss)
                total += loss.item()
        return total

    def _token_losses(self, batch: Batch, example: Example, logprobs: Tensor) -> Tensor:
        if example.taught:
            batch.per_token["teacher/loss"].append(-logprobs.detach())
            return losses.teacher_loss(logprobs, example.advantage, self._teacher.weight)
        if example not in batch.old:
            batch.old[example] = logprobs.detach()
            batch.per_token["sampler_gap"].append((batch.old[example] - self._sampled(example)).abs())
        old = batch.old[example]
        loss, clipped = losses.policy_loss(logprobs, old, example.advantage, self._grpo)
        batch.per_token["clipped"].append(clipped)
        if cap := self._grpo.importance_sampling_cap:
            loss = loss * losses.sampler_correction(old, self._sampled(example), cap)
        if batch.beta:
            kl = losses.kl_estimate(logprobs, batch.reference[example])
            if self._grpo.use_bias_correction_kl:
                kl = kl * losses.ratio(logprobs - old)
            batch.per_token["kl"].append(kl.detach())
            loss = loss + batch.beta * kl
        return loss

    def _sampled(self, example: Example) -> Tensor:
        return torch.tensor(example.sampled, device=self.policy.network.device)

    def _logprobs(self, examples: Sequence[Example]) -> dict[Example, Tensor]:
        return {key: value for part in self._micro_batches(examples) for key, value in self._forward(part).items()}

    def _forward(self, examples: Sequence[Example]) -> dict[Example, Tensor]:
        values = self.policy.network.logprobs([row for example in examples for row in example.rows], self._temperature)
        return dict(zip(examples, values.split([len(example.sampled) for example in examples]), strict=True))

    def _micro_batches(self, examples: Sequence[Example]) -> list[list[Example]]:
        network = self.policy.network
        # The longest episode has to fit anyway, and half as much again lets its group share the prompt.
        longest = max((len(ids) for example in examples for ids, _ in example.rows), default=0)
        budget = self._budget or max(DEFAULT_TOKENS[network.device.type], int(1.5 * longest))
        return micro_batches(examples, budget, network.shares_prefixes)
