"""For distillation: another model's log-probs of the tokens that the policy sampled."""

from collections.abc import Callable, Sequence

import torch

from ..core.episode import Episode
from ..core.settings import TrainSettings
from ..models.devices.footprint import usual_sizes
from ..models.devices.room import needing_memory
from ..models.network import Network
from .batches import Example, by_prompt, micro_batches

Scorer = Callable[[Sequence[Example]], list[list[float]]]
"""Gives each example's log-probs."""

Scores = dict[tuple[int, int], list[float]]
"""By the episode's `group` and `sample`."""


def score(scorer: Scorer, groups: Sequence[Sequence[Episode]]) -> Scores:
    """Score what the policy itself played, with or without a reward. An error is never trained on."""
    own = [e for group in groups for e in group if e.reply_tokens and not e.teacher and e.outcome != "error"]
    scores = scorer([Example(e.group, [row for row in e.contexts() if row[1]]) for e in own]) if own else []
    return {(episode.group, episode.sample): values for episode, values in zip(own, scores, strict=True)}


@torch.no_grad()
@needing_memory("Memory ran out in the model of --distill-from. Resume with a lower train.micro_batch_tokens.")
def score_locally(
    network: Network, temperature: float, train: TrainSettings, examples: Sequence[Example]
) -> list[list[float]]:
    """A `Scorer` that computes a group's shared prompt once, as the learner does."""
    longest = max(len(ids) for example in examples for ids, _ in example.rows)
    budget, scores = usual_sizes(train, network.device.type, longest).tokens, []
    for prompt, parts in by_prompt(micro_batches(examples, budget, network.shares_prefixes)):
        with network.holding(prompt):
            scores += [network.logprobs([row for one in part for row in one.rows], temperature) for part in parts]
    return [values.tolist() for values in torch.cat(scores).cpu().split([example.tokens for example in examples])]
