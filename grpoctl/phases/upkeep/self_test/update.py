"""The update's paths, forward and backward, against stock transformers and PEFT on one row at a time."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ....core.settings import LoraSettings, TrainSettings
from ....learning.batches import Example
from ....learning.learner import Learner
from ....learning.objectives.sft import Sft
from ....models.adapters import attach
from ....models.base import load_weights
from ....models.devices.grouped_heads import mend_sdpa
from ....models.network import LONG_TREE
from ....models.policy import Policy
from ....models.probing import perturbed
from .checks import Case, Dropped, Outcome, Status
from .gaps import judged, logprob_gap, relative_gap
from .random_models import base_of, free_device, load_policy, model_settings, on_a_model, random_ids, require_room

PROMPT, REPLY, MEMBERS = 200, 64, 4
LONG_PASS = LONG_TREE + 200  # Tokens, which hold a long group.


@dataclass(frozen=True)
class Pass:
    """Each example's log-probs, and the gradient of the mean of all, on the host."""

    logprobs: list[Tensor]
    gradient: dict[str, Tensor]

    def gaps(self, plain: "Pass") -> dict[str, float]:
        return {
            "logprob_gap": logprob_gap(self.logprobs, plain.logprobs),
            "gradient_gap": relative_gap(self.gradient, plain.gradient),
        }


class GroupedSft(Sft):
    grouped = True


@on_a_model
def padded_rows(case: Case) -> Outcome:
    plain = _stock(case, long=False)
    return judged(case, both_passes(learner_for(load_policy(case, trees=False)), _group(case, False)).gaps(plain))


@on_a_model
def prefix_tree(case: Case) -> Outcome:
    return _on_a_tree(case)


@on_a_model
def micro_batches(case: Case) -> Outcome:
    return _on_a_tree(case, tokens=case.tokens(PROMPT + 2 * REPLY))


@on_a_model
def chunked_attention(case: Case) -> Outcome:
    return _on_a_tree(case, long=True, flex=False)


@on_a_model
def flex_attention(case: Case) -> Outcome:
    return _on_a_tree(case, long=True, flex=True)


@on_a_model
def checkpointing(case: Case) -> Outcome:
    return _on_a_tree(case, long=case.device != "cpu", recompute=True)


@on_a_model
def learning(case: Case) -> Outcome:
    """Steps on the same rows must lower their loss. In fp16 a step may rightly be skipped, to lower the loss scale."""
    examples = _group(case, long=False)
    learner = Learner(load_policy(case), Sft([[example.rows] for example in examples]), TrainSettings())
    losses = [learner.update(range(len(examples)), 2e-4).metrics["loss"] for _ in range(5)]
    status: Status = "ok" if losses[-1] < losses[0] - 0.02 else "problem"
    return Outcome(status, f"loss {losses[0]:.3f} to {losses[-1]:.3f} in 4 steps", {"losses": losses})


def with_trees(case: Case) -> Policy:
    """The policy, if it has kept the passes that its device should have."""
    policy = load_policy(case)
    if not policy.network.shares_prefixes:
        raise Dropped("The prefix tree")
    if (case.device, case.dtype, case.quantised) == ("cpu", "fp32", False) and not policy.network.cpu_forward:
        raise Dropped("The tuned CPU pass")
    return policy


def learner_for(policy: Policy, tokens: int = LONG_PASS, recompute: bool = False) -> Learner[Any]:
    return Learner(policy, GroupedSft([]), TrainSettings(micro_batch_tokens=tokens, gradient_checkpointing=recompute))


def both_passes(learner: Learner[Any], examples: Sequence[Example]) -> Pass:
    seen, tokens = {}, sum(example.tokens for example in examples)

    def loss(example: Example, logprobs: Tensor) -> Tensor:
        seen[example] = logprobs.detach().cpu()
        return logprobs.sum() / tokens

    with perturbed(learner.policy.network.model):
        learner.backward(examples, loss)
    gradient = _gradient(learner.policy.network.model, float(learner.optimiser.state()["loss_scale"]))
    learner.optimiser.forget_gradient()
    return Pass([seen[example] for example in examples], gradient)


def _on_a_tree(
    case: Case, long: bool = False, flex: bool | None = None, tokens: int = LONG_PASS, recompute: bool = False
) -> Outcome:
    """`flex` demands FlexAttention or forbids it. None leaves it to the network."""
    if long:
        require_room(case, LONG_PASS)
    plain, policy = _stock(case, long), with_trees(case)
    if flex is False:
        policy.network.flex_from = None
    expected = flex or policy.network.flex_from is not None
    ours = both_passes(learner_for(policy, tokens, recompute), _group(case, long))
    if expected and policy.network.flex_from is None:
        raise Dropped("FlexAttention")
    return judged(case, ours.gaps(plain))


def _group(case: Case, long: bool) -> list[Example]:
    """Replies of unequal lengths to one prompt. A `long` group makes a tree that is not attended to by blocks."""
    length, reply = (LONG_TREE - 500, 150) if long else (case.tokens(PROMPT), case.tokens(REPLY))
    prompt = random_ids(case, length, seed=0)
    rows = [prompt + random_ids(case, reply + member, seed=1 + member) for member in range(MEMBERS)]
    return [Example(0, [(ids, range(length, len(ids)))]) for ids in rows]


@functools.lru_cache(2)
def _stock(case: Case, long: bool) -> Pass:
    plain = _row_by_row(case, _group(case, long))
    free_device(case)
    return plain


def _row_by_row(case: Case, examples: Sequence[Example]) -> Pass:
    if case.device != "cpu":
        mend_sdpa()  # Any earlier check has done so. Without it, fp32 and a T4 would hold every score.
    model = load_weights(base_of(case), model_settings(case))
    torch.manual_seed(0)  # As `Policy` does, for the same LoRA.
    attach(model, None, LoraSettings()).eval()
    scale = 1024 if case.dtype == "fp16" else 1  # Or the smaller gradients would vanish.
    logprobs, tokens = [], sum(example.tokens for example in examples)
    with perturbed(model):
        for example in examples:
            ids = torch.tensor([example.rows[0][0]], device=model.device)
            logits = model(ids[:, :-1], use_cache=False, logits_to_keep=example.tokens).logits[0].float()
            chosen = logits.log_softmax(-1).gather(1, ids[0, -example.tokens :, None])[:, 0]
            (chosen.sum() * scale / tokens).backward()
            logprobs.append(chosen.detach().cpu())
    return Pass(logprobs, _gradient(model, scale))


def _gradient(model: Any, scale: float) -> dict[str, Tensor]:
    return {
        name: torch.zeros(weight.shape) if weight.grad is None else weight.grad.float().cpu() / scale
        for name, weight in model.named_parameters()
        if weight.requires_grad
    }
