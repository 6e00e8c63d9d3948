"""A loaded language model's forward passes: over prefix trees where that proves right, else row by row."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

from ..core.errors import UsageError
from ..core.progress import log
from .base import body
from .cpu.choice import Forward, choose_passes
from .cpu.spinning import yield_to_busy_processes
from .devices.grouped_heads import mend_sdpa
from .logprobs import CHUNK_LOGITS, chosen_logprobs
from .prefix.attention import NewNodes, WholeTree, tree_mask
from .prefix.chunked import ChunkedTree
from .prefix.flex import FlexProof, FlexTree, failure
from .prefix.layers import RECURRENT, has_window, kinds_of, known_obstacle, narrowed, switch_back, switch_to_trees
from .prefix.recurrent import checking_gradients
from .prefix.runs import SHORTEST, Runs
from .prefix.stores import NodeStore, PrefixStore
from .prefix.tree import PrefixTree
from .transfer import send

LONG_TREE = 2048
LOGIT_FACTORS = ("logit_scale", "lm_head_multiplier", "output_multiplier")
LOGIT_CAPS = ("final_logit_softcapping", "logits_soft_cap", "output_logit_soft_cap")
NO_FLEX = "FlexAttention is not used, because {}. Long episodes will be slower."

Row = tuple[Sequence[int], Sequence[int]]
"""Token ids, and the positions in them whose log-probs are wanted."""

Layout = tuple[Callable[[Tensor], Tensor], Sequence[Sequence[int]]]
"""A function from nodes to their hidden states, and each row's nodes."""


class Network:
    """Runs `model`, a transformers model with any adapters injected, in the precision `dtype`."""

    def __init__(self, model: Any, dtype: torch.dtype, share_prefixes: bool = True, sharded: bool = False) -> None:
        self.model, self.sharded = model, sharded
        self.on_forward: Callable[[], object] = lambda: None
        self.flex_from: int | None = None
        self.cpu_forward: Forward | None = None
        self.dtype = dtype
        self.device: torch.device = model.device
        self.config = model.config.get_text_config()
        self.recurrent = bool(kinds_of(self.config) & RECURRENT)
        self.tree_mask = tree_mask(has_window(self.config), self.device)
        self.tokens_computed = 0
        self.checkpointing = False
        self.chunk_logits = CHUNK_LOGITS
        self._used_flex = False  # In the last pass.
        self._prefix: tuple[Sequence[int], PrefixStore | None] = (), None
        self._head_dtype = model.dtype
        self._scale, self._cap = _logit_scale(self.config), _first(self.config, LOGIT_CAPS)
        if self.device.type == "cpu":
            yield_to_busy_processes()
        else:
            mend_sdpa()
        self._check_head()
        obstacle = self._try_trees() if share_prefixes else None
        if obstacle:
            log.info(f"Prefixes are not shared, because {obstacle}. Taking the plain path.")
        self.shares_prefixes = share_prefixes and not obstacle
        plain_cpu = self.device.type == "cpu" and dtype == model.dtype == torch.float32
        if share_prefixes and plain_cpu and not sharded:
            with narrowed(self.config):
                self.cpu_forward = choose_passes(model, self.shares_prefixes, self._probe_logits)
        if self.shares_prefixes and self.device.type == "cuda":
            self.flex_from = LONG_TREE if self._flex_agrees() else None

    def precision(self) -> AbstractContextManager[Any]:
        # Only weights that all train are held in fp32 and computed in less. The cast cache would outlive a swap.
        if self.dtype == self.model.dtype:
            return nullcontext()
        return torch.autocast(self.device.type, self.dtype, cache_enabled=False)

    def tensor(self, values: Any) -> Tensor:
        return send(torch.tensor(values, dtype=torch.long), self.device)

    def logits(self, hidden: Tensor) -> Tensor:
        """[n, width] -> [n, vocabulary] in fp32, as the model's own forward pass would end."""
        with self.precision():  # Mamba's hidden states are fp32 whatever its weights are.
            logits: Tensor = self.model.get_output_embeddings()(hidden.to(self._head_dtype)).float()
        if self._scale != 1:
            logits = logits * self._scale
        return torch.tanh(logits / self._cap) * self._cap if self._cap else logits

    def forward(self, ids: Tensor, **inputs: Any) -> Any:
        self.tokens_computed += ids.numel()
        self.on_forward()
        with self.precision():
            return body(self.model)(input_ids=ids, **inputs)

    def idle(self) -> Tensor:
        """Run a pass whose result is 0, to keep a process with no work in step with those that need its shards."""
        return self.logprobs([([0, 0, 0], [2])]).sum() * 0

    def grow(self, new_nodes: Sequence[NewNodes], wanted: Tensor | None = None) -> Tensor:
        """The hidden states [nodes, width] of the trees' new nodes, or of those `wanted`, from one forward pass."""
        ids = self.tensor([[token for new in new_nodes for token in new.tree.tokens[new.start :]]])
        positions = self.tensor([[depth for new in new_nodes for depth in new.tree.depths[new.start :]]])
        if self.cpu_forward and not self._recomputes():
            self.tokens_computed += ids.numel()
            return self.cpu_forward(ids, positions, new_nodes, wanted)
        trees = {"new_nodes": new_nodes} | ({"runs": Runs(new_nodes, self.device)} if self.recurrent else {})
        output = self.forward(ids, position_ids=positions, attention_mask=self.tree_mask, use_cache=False, **trees)
        hidden: Tensor = output.last_hidden_state[0]
        return hidden if wanted is None else hidden[wanted]

    @contextmanager
    def holding(self, ids: Sequence[int]) -> Iterator[None]:
        """Compute a prefix once for the `logprobs` within, and on leaving take their gradients back through it.

        It must end before any token from which a wanted one is predicted.
        """
        if not ids or not self._can_hold():
            yield
            return
        tree, store = PrefixTree(), PrefixStore()
        tree.extend([], ids)
        # A context that restarts often parts from the prompt just before its end, where a template opens the thinking.
        store.states.wanted = {len(ids) - 1, len(ids) - 1 - SHORTEST}
        self.grow([NewNodes(tree, store=store)], self.tensor([0]))
        for state in store.states.after.values():
            state.replace(store.cut)
        self._prefix = ids, store
        try:
            yield
        finally:
            self._prefix = (), None
        store.backward()

    def logprobs(self, rows: Sequence[Row], temperature: float = 1.0) -> Tensor:
        """The wanted log-probs of all rows, end to end."""
        hidden_of, nodes = self._as_tree(rows) if self.shares_prefixes else self._padded(rows)
        # Position p is predicted from position p - 1: the prompt's last node predicts every member's first token.
        wanted = [(path[p - 1], ids[p]) for path, (ids, positions) in zip(nodes, rows, strict=True) for p in positions]
        distinct = {pair: index for index, pair in enumerate(dict.fromkeys(wanted))}
        sources, targets = self.tensor(list(distinct)).T
        frozen = not any(weight.requires_grad for weight in self.model.get_output_embeddings().parameters())
        hidden, vocab = hidden_of(sources), self.config.vocab_size
        values = chosen_logprobs(self.logits, hidden, targets, temperature, vocab, frozen, self.chunk_logits)
        return values[self.tensor([distinct[pair] for pair in wanted])]

    def uncached(self, sequences: Sequence[Sequence[int]]) -> list[Tensor]:
        """Each sequence's hidden states [tokens, width], from one plain pass."""
        hidden = self._hidden(self._padded, [[*ids, 0] for ids in sequences])
        return list(hidden.split([len(ids) for ids in sequences]))

    def drop_flex(self, error: Exception) -> bool:
        """Give up FlexAttention if the pass that raised `error` used it, and say whether that can be tried again.

        Passing its check is not enough, since it is compiled again for other shapes.
        """
        if not self._used_flex or self.sharded:
            return False
        self.flex_from, self._used_flex = None, False
        log.warning(NO_FLEX.format(failure(error)))
        return True

    def _recomputes(self) -> bool:
        """Whether this pass has gradient checkpointing, which only transformers' own layers offer."""
        return self.checkpointing and torch.is_grad_enabled()

    def _can_hold(self) -> bool:
        """Going on from a prefix takes masks that grow with the square of the context, which a GPU has no room for."""
        rope = str(getattr(self.config, "rope_parameters", None))  # LongRoPE would turn a prompt alone by other angles.
        fits = self.device.type == "cpu" and not self.sharded and not self._recomputes()
        return self.shares_prefixes and fits and "longrope" not in rope

    def _as_tree(self, rows: Sequence[Row]) -> Layout:
        tree, (prefix, store) = PrefixTree(), self._prefix
        tree.extend([], prefix)
        tree.take_branches()
        paths: list[list[int]] = [[] for _ in rows]
        for path, (ids, _) in zip(paths, rows, strict=True):
            tree.extend(path, ids[:-1], store.states.after if store and self.recurrent else None)
        new = NewNodes(tree, len(prefix), store, self._whole(tree))
        return lambda nodes: self.grow([new], nodes - len(prefix)), paths

    def _whole(self, tree: PrefixTree) -> WholeTree | None:
        """The attention for a long tree on a GPU, where the masks and keys of all its blocks would be too much."""
        self._used_flex = self.flex_from is not None and len(tree) >= self.flex_from
        if self._used_flex:
            return FlexTree(tree, self.device)
        return ChunkedTree(tree, self.device) if self.device.type != "cpu" and len(tree) >= LONG_TREE else None

    def _padded(self, rows: Sequence[Row]) -> Layout:
        # Padding on the right needs no mask: no causal layer, recurrent ones included, looks ahead.
        width = max(len(ids) for ids, _ in rows) - 1
        padded = self.tensor([[*ids[:-1], *[0] * (width + 1 - len(ids))] for ids, _ in rows])
        hidden = self.forward(padded, use_cache=False).last_hidden_state
        return hidden.flatten(0, 1).__getitem__, [range(row * width, (row + 1) * width) for row in range(len(rows))]

    def _hidden(self, lay_out: Callable[[Sequence[Row]], Layout], sequences: Sequence[Sequence[int]]) -> Tensor:
        """The hidden states of all but the last token of each."""
        hidden_of, paths = lay_out([(ids, []) for ids in sequences])
        pairs = zip(paths, sequences, strict=True)
        return hidden_of(self.tensor([node for path, ids in pairs for node in path[: len(ids) - 1]]))

    def _decoded(self, ids: Sequence[int]) -> Tensor:
        """Hidden states as the tree sampler gets them: a prompt, an observation, then single tokens."""
        tree, store, hidden = PrefixTree(), NodeStore(), []
        path: list[int] = []
        for part in (ids[:2], ids[2:-2], ids[-2:-1], ids[-1:]):
            tree.extend(path, part)
            store.states.wanted = {path[-1]}
            hidden.append(self.grow([NewNodes(tree, len(path) - len(part), store)]))
        return torch.cat(hidden)

    def _probe(self) -> list[list[int]]:
        ids = torch.randint(self.config.vocab_size, (20,), generator=torch.Generator().manual_seed(0)).tolist()
        return [ids[:12], ids[:5] + ids[12:17], ids[17:]]

    def _agree(self, ours: Tensor, stock: Tensor) -> bool:
        tolerance = 1e-3 if self.dtype == torch.float32 else 5e-2
        return bool((ours - stock).float().norm() <= tolerance * stock.float().norm())

    @torch.no_grad()
    def _check_head(self) -> None:
        ids, name = self.tensor([self._probe()[-1]]), type(self.model).__name__
        try:
            with self.precision():
                stock = self.model(input_ids=ids, use_cache=False).logits
            follows = self._agree(self.logits(self.forward(ids, use_cache=False).last_hidden_state), stock)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # Any architecture may object in any way.
            cause = f"{type(error).__name__}: {' '.join(str(error).split())}"
            cure = "Load it unquantised" if getattr(self.model, "is_quantized", False) else "Use another model"
            raise UsageError(f"grpoctl cannot run {name} as it is loaded ({cause}). {cure}.") from error
        if not stock.isfinite().all():
            raise UsageError(
                "The model gives logits that are not finite. Check its weights, or --set model.dtype=fp32."
            )
        if not follows:
            raise UsageError(f"{name} computes its logits in a way that grpoctl cannot follow.")

    @torch.no_grad()
    def _flex_agrees(self) -> bool:
        tree = PrefixTree()
        for ids in self._probe():
            tree.extend([], ids * 30)  # Long enough for blocks that are full, partly full and empty.
        proof = FlexProof(tree, self.device, self._agree)
        self.grow([NewNodes(tree, whole=proof)])
        if proof.obstacle:
            log.info(NO_FLEX.format(proof.obstacle))
        return not proof.obstacle

    def _probe_logits(self, forward: Forward | None) -> Tensor:
        self.cpu_forward = forward
        if self.shares_prefixes:
            return self.logits(self._hidden(self._as_tree, self._probe()))
        return self.logits(self._hidden(self._padded, self._probe()[:1]))  # Recurrent layers keep much for each row.

    @torch.no_grad()
    def _try_trees(self) -> str | None:
        """Switch to tree attention and compare it with the stock forward pass. Returns what stood in the way."""
        if obstacle := known_obstacle(self.model):
            return obstacle
        try:
            if self._trees_agree():
                return None
            obstacle = "tree attention did not match the model's own forward pass"
        except Exception as error:  # Any architecture may object in any way.
            obstacle = f"tree attention failed on this model ({type(error).__name__}: {error})"
        switch_back(self.model)
        return obstacle

    def _trees_agree(self) -> bool:
        with narrowed(self.config):
            stock = self._hidden(self._padded, self._probe())
            switch_to_trees(self.model)
            with checking_gradients(self.model, self._agree) as verdicts:
                packed = self._hidden(self._as_tree, self._probe())
            decoded = self._decoded(self._probe()[0][:-1])
        return all(verdicts) and self._agree(packed, stock) and self._agree(decoded, stock[: len(decoded)])


def _logit_scale(config: Any) -> float:
    """Granite divides by its `logits_scaling`, and HyperCLOVA X multiplies."""
    scaling = getattr(config, "logits_scaling", None) or 1
    return (_first(config, LOGIT_FACTORS) or 1) * (scaling if "hyperclovax" in config.model_type else 1 / scaling)


def _first(config: Any, names: Sequence[str]) -> float | None:
    return next((value for name in names if (value := getattr(config, name, None))), None)
