"""The update: from a step's graded groups to new weights."""

import statistics
import warnings
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

import torch
from torch import Tensor

from ..core.episode import Episode
from ..core.errors import RunError
from ..core.progress import log
from ..core.settings import GrpoSettings, TeacherSettings, TrainSettings
from ..models.policy import Policy
from ..models.team import Team
from . import losses
from .advantages import advantages
from .batches import Cost, Example, by_prompt, dealt, micro_batches
from .optimiser import Optimiser

T = TypeVar("T")

DEFAULT_TOKENS = {"cpu": 640, "cuda": 8192}
NOTHING_FINISHED = (
    "No episode of a step finished, so grpo.mask_truncated_completions left nothing to train on. "
    "Raise --max-new-tokens or --max-turns."
)
OUT_OF_MEMORY = (
    "The update ran out of memory. Resume with a lower train.micro_batch_tokens, with train.gradient_checkpointing or "
    "with more processes; or start again with a lower rollout.max_context."
)


@dataclass
class Batch:
    """One step's examples, with the log-probs that stay fixed through its updates and what was measured on the way."""

    examples: list[Example]
    beta: float
    weights: dict[Example, float] = field(default_factory=dict)
    old: dict[Example, Tensor] = field(default_factory=dict)
    reference: dict[Example, Tensor] = field(default_factory=dict)
    others: set[Example] = field(default_factory=set)
    per_token: defaultdict[str, list[Tensor]] = field(default_factory=lambda: defaultdict(list))

    def needed(self, examples: Sequence[Example]) -> list[Example]:
        """Without a KL term, an advantage of 0 gives a gradient of exactly 0, so it need not be computed."""
        examples = [example for example in examples if example not in self.others]
        return [e for e in examples if e.sampled and (e.advantage > 0 if e.taught else e.advantage or self.beta)]

    def needed_own(self, examples: Sequence[Example]) -> list[Example]:
        """Those with a ratio and a KL term."""
        return [example for example in self.needed(examples) if not example.taught]


class Learner:
    """`temperature` is the sampler's. `max_length` is the most tokens an episode can have, `dr_grpo`'s divisor.

    Each process of a `team` is given the same groups, and computes its share of them.
    """

    def __init__(
        self,
        policy: Policy,
        grpo: GrpoSettings,
        train: TrainSettings,
        temperature: float,
        max_length: int,
        teacher: TeacherSettings | None = None,
        team: Team | None = None,
    ) -> None:
        self._teacher, self._team = teacher or TeacherSettings(), team or Team()
        self._checkpointing = train.gradient_checkpointing
        self.policy, self._grpo, self._budget = policy, grpo, train.micro_batch_tokens
        self._temperature, self._max_length = temperature, max_length
        self.optimiser = Optimiser(policy, train, team)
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
        mini_batches = self._mini_batches(batch)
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
        sums = {name: (float(torch.cat(v).float().sum()), sum(map(len, v))) for name, v in batch.per_token.items()}
        measured = self._team.gather(sums)
        return {
            "loss": statistics.fmean([loss for loss, _ in applied] or [0.0]),
            "grad_norm": statistics.fmean([norm for _, norm in applied] or [0.0]),
            "updates": len(applied),
            "skipped_updates": len(results) - len(applied),
            "groups_dropped": len(groups) - len({example.group for example in batch.examples}),
            **{name: _mean([own[name] for own in measured if name in own]) for own in measured for name in own},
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
        for examples in self._mini_batches(batch) if self._team.size > 1 else []:
            hands = dealt(batch.needed(examples), self._team.size, self.policy.network.shares_prefixes)
            batch.others |= set(examples) - set(hands[self._team.rank])
        if off_policy:
            batch.old = {example: self._sampled(example) for example in batch.examples}
        if beta:
            with self.policy.reference():
                batch.reference = self._logprobs(batch.needed_own(batch.examples))
        return batch

    def accumulate(self, batch: Batch, examples: Sequence[Example]) -> float:
        """Add one update's gradient to the parameters, a micro-batch at a time, and give its loss."""
        needed = batch.needed(examples)
        return sum(self._team.gather(self._fitting(needed, lambda parts: self._backward(batch, parts))))

    def _backward(self, batch: Batch, micro_batches: list[list[Example]]) -> float:
        total = 0.0
        with self.policy.training():
            for prompt, parts in by_prompt(micro_batches):
                with self.policy.network.holding(prompt):
                    for part in parts:
                        terms = [
                            self._token_losses(batch, example, logprobs).sum() * batch.weights[example]
                            for example, logprobs in self._forward(part).items()
                        ]
                        loss = torch.stack(terms).sum() if terms else self.policy.network.idle()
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
        def forward(micro_batches: list[list[Example]]) -> dict[Example, Tensor]:
            for _ in range(micro_batches.count([])):
                self.policy.network.idle()
            values: dict[Example, Tensor] = {}
            for prompt, parts in by_prompt(micro_batches):
                with self.policy.network.holding(prompt):
                    values |= {key: value for part in parts for key, value in self._forward(part).items()}
            return values

        return self._fitting(examples, forward)

    def _forward(self, examples: Sequence[Example]) -> dict[Example, Tensor]:
        if not examples:
            return {}
        values = self.policy.network.logprobs([row for example in examples for row in example.rows], self._temperature)
        return dict(zip(examples, values.split([len(example.sampled) for example in examples]), strict=True))

    def _mini_batches(self, batch: Batch) -> list[list[Example]]:
        places = sorted({example.group for example in batch.examples})
        shares = [places[index :: self._grpo.mini_batches] for index in range(self._grpo.mini_batches)]
        mini_batches = [[example for example in batch.examples if example.group in share] for share in shares]
        return [examples for examples in mini_batches if any(example.sampled for example in examples)]

    def _fitting(self, examples: Sequence[Example], work: Callable[[list[list[Example]]], T]) -> T:
        """Do `work` on the micro-batches. If memory runs out, start again with smaller ones, and keep to those."""
        network = self.policy.network
        while True:
            parts = self._micro_batches(examples)
            if network.sharded:  # Every process takes part in every pass.
                parts += [[]] * (max(self._team.gather(len(parts))) - len(parts))
            try:
                return work(parts)
            except torch.OutOfMemoryError:
                pass  # Outside this block the traceback, and the tensors that it holds, are freed.
            self.optimiser.forget_gradient()
            costs = [Cost(network.shares_prefixes).add(part) for part in parts if len(part) > 1]
            if network.sharded or (self._checkpointing and not costs):
                raise RunError(OUT_OF_MEMORY)
            if costs:
                self._budget = max(1, max(costs) // 2)
                log.warning(f"Out of memory. Going on with micro-batches of {self._budget} tokens.")
            else:
                self._checkpointing = True
                self.policy.enable_gradient_checkpointing()
                log.warning("Out of memory on a single episode. Going on with gradient checkpointing.")

    def _micro_batches(self, examples: Sequence[Example]) -> list[list[Example]]:
        network = self.policy.network
        # The longest episode has to fit anyway, and half as much again lets its group share the prompt.
        longest = max((len(ids) for example in examples for ids, _ in example.rows), default=0)
        budget = self._budget or max(DEFAULT_TOKENS[network.device.type], int(1.5 * longest))
        return micro_batches(examples, budget, network.shares_prefixes)


def _mean(sums: Sequence[tuple[float, int]]) -> float:
    return sum(total for total, _ in sums) / sum(count for _, count in sums)
