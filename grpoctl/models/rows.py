"""Decoding a padded batch on the model's own cache, and the proof that this gives what an uncached pass does."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..core.errors import UsageError
from .base import cache_argument
from .network import Network

PROBE_PROMPTS = (13, 2, 7)
# For each decoded token, the rows that go on: one is repeated, as for a group, and later two leave.
PROBE_STEPS = ([0, 1, 2, 1], *[[0, 1, 2, 3]] * 4, [1, 2], *[[0, 1]] * 4)


class Rows:
    """Contexts that grow a token at a time. `hidden` [rows, width] is the state after each one's last token."""

    def __init__(self, network: Network, contexts: Sequence[Sequence[int]]) -> None:
        self._network, self._cache_name = network, cache_argument(network.model)
        self._recurrent = set(getattr(network.config, "layer_types", None) or []) == {"linear_attention"}
        width = max(map(len, contexts))
        self._mask = network.tensor([[0] * (width - len(context)) + [1] * len(context) for context in contexts])
        self._forward(network.tensor([[0] * (width - len(context)) + list(context) for context in contexts]), None)

    def extend(self, rows: list[int], tokens: Sequence[int]) -> None:
        """Keep only `rows`, which may repeat, and add a token to each."""
        if rows != list(range(len(self._mask))):
            self._cache.reorder_cache(index := self._network.tensor(rows))
            self._mask = self._mask[index]
        self._mask = torch.nn.functional.pad(self._mask, (0, 1), value=1)
        self._forward(self._network.tensor(tokens)[:, None], self._cache)

    def _forward(self, ids: Tensor, cache: Any) -> None:
        new = slice(-ids.shape[1], None)
        positions = (self._mask.cumsum(-1) - 1).clamp(min=0)[:, new]
        # Attention masks its cached keys. A model without any multiplies its input by the mask, which would broadcast.
        mask = self._mask[:, new] if self._recurrent else self._mask
        inputs = {"attention_mask": mask, "position_ids": positions, "use_cache": True, self._cache_name: cache}
        output = self._network.forward(ids, **inputs)
        self.hidden: Tensor = output.last_hidden_state[:, -1]
        self._cache: Any = getattr(output, self._cache_name)


def prove_rows(network: Network) -> None:
    """Refuse a model on which `Rows` and the learner's uncached pass differ."""
    try:
        gap = _gap(network)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # Any architecture may object in any way.
        raise _refusal(network, f"decoding on its cache fails ({type(error).__name__}: {error})") from error
    if not gap <= (1e-3 if network.dtype == torch.float32 else 0.15):
        raise _refusal(network, f"decoding on its cache is {gap:.1%} away from an uncached forward pass")


@torch.inference_mode()
def _gap(network: Network) -> float:
    """The relative error of the hidden states, in the worst row.

    A row counts by its median, because in half precision rounding sends the odd token to another expert.
    """
    generator = torch.Generator().manual_seed(0)

    def draw(count: int) -> list[int]:
        return torch.randint(network.config.vocab_size, (count,), generator=generator).tolist()

    contexts = [draw(length) for length in PROBE_PROMPTS]
    batch = Rows(network, contexts)
    states = [[state] for state in batch.hidden]
    ended = []
    for rows in PROBE_STEPS:
        ended += [(contexts[row], states[row]) for row in range(len(contexts)) if row not in rows]
        batch.extend(rows, tokens := draw(len(rows)))
        contexts = [[*contexts[row], token] for row, token in zip(rows, tokens, strict=True)]
        states = [[*states[row], state] for row, state in zip(rows, batch.hidden, strict=True)]
    ended += zip(contexts, states, strict=True)
    gaps = []
    for (_, decoded), whole in zip(ended, network.uncached([ids for ids, _ in ended]), strict=True):
        expected = whole[-len(decoded) :].float()
        gaps.append(((torch.stack(decoded) - expected).norm(dim=-1) / expected.norm(dim=-1)).quantile(0.5))
    return float(torch.stack(gaps).max())


def _refusal(network: Network, cause: str) -> UsageError:
    return UsageError(
        f"The local sampler would sample wrongly from {type(network.model).__name__}: {' '.join(cause.split())}.\n"
        "Use another model, or a server that runs this one: --sampler vllm"
    )
