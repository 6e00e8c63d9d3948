"""Decoding by one compiled step on a pool. Prompts and observations go into that pool by the ordinary pass."""

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...core.progress import log
from ..base import body
from ..devices.room import is_out_of_memory
from ..network import Network
from ..prefix.attention import NewNodes
from ..transfer import send
from .graphs import CudaGraphs
from .plain import HIDDEN, PlainDecoder
from .pool import FIRST_SIZE, SCRATCH, Pool, PoolStore
from .step import Node, batches, lay_out, step

# The compiler shapes its kernels for the first sizes that it sees.
USUAL_ROWS = 64
USUAL_LENGTH = 1024


class CompiledStep:
    """What outlasts a pass: the compiled function, why it may no longer be used, and how large a pool was needed.

    The weights are among the graph's inputs, and the sizes of the batch, the paths and the pool are symbols in it.
    """

    def __init__(self, device: torch.device, backend: Any = "inductor") -> None:
        self._backend = backend
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self.obstacle: str | None = None
        self.pool_size = FIRST_SIZE

    def on(self, network: Network, pool: Pool) -> Callable[[Tensor], None]:
        """The step for as long as neither the pool nor the weights move."""
        run = partial(self._run, network, pool.tensors)
        return CudaGraphs(run, self._stream) if self._stream else run

    @cached_property
    def _compiled(self) -> Callable[..., None]:
        return torch.compile(step, fullgraph=True, dynamic=False, backend=self._backend)

    def _run(self, network: Network, pool: dict[object, Tensor], inputs: Tensor) -> None:
        torch._dynamo.mark_dynamic(inputs, [0, 1])
        for tensor in pool.values():
            torch._dynamo.mark_dynamic(tensor, tensor.ndim - 2)
        with network.precision():
            self._compiled(body(network.model), network.tree_mask, inputs, pool)

    def drop(self, obstacle: str) -> None:
        self.obstacle = obstacle
        log.info(f"Decoding is not compiled, because {obstacle}. Taking the plain step.")


class CompiledDecoder:
    def __init__(self, network: Network, compiled: CompiledStep) -> None:
        self._network, self._compiled, self._plain = network, compiled, PlainDecoder(network)
        self._pool = Pool(compiled.pool_size)
        self._run: Callable[[Tensor], None] | None = None

    def store(self) -> PoolStore:
        return PoolStore(self._pool)

    def grow(self, new_nodes: Sequence[NewNodes]) -> None:
        """Trees that grow by single tokens take the compiled step, once a plain pass has made the pool's tensors."""
        size, ready = self._pool.size, self._pool.tensors and not self._compiled.obstacle
        for new in new_nodes:
            _store(new).add(new.size)
        if self._pool.size != size:
            self._run = None
        decoded = [new for new in new_nodes if ready and new.size == len(new.branches)]
        self._plain.grow([new for new in new_nodes if new not in decoded])
        if decoded and not self._step([node for new in decoded for node in _nodes(new)]):
            self._plain.grow(decoded)
        else:
            self._network.tokens_computed += sum(new.size for new in decoded)

    def hidden(self, nodes: Sequence[tuple[PoolStore, int]]) -> Tensor:
        slots = send(np.array([store.slots[node] for store, node in nodes]), self._network.device)
        return self._pool.tensors[HIDDEN].index_select(0, slots)

    def clear(self, expect_as_much: bool) -> None:
        """The graphs go too, so the next pass sees whatever has been done to the model in between."""
        self._compiled.pool_size = self._pool.size if expect_as_much else FIRST_SIZE
        self._pool, self._run = Pool(self._compiled.pool_size), None

    def warm_up(self) -> None:
        """Compile now, on a step that is all padding."""
        self._step([(0, np.full(USUAL_LENGTH, SCRATCH))] * USUAL_ROWS)

    def _step(self, nodes: Sequence[Node]) -> bool:
        """Compute the nodes, or drop the compiled step for good and say that it failed."""
        self._run = self._run or self._compiled.on(self._network, self._pool)
        try:
            for batch in batches(nodes):
                self._run(send(lay_out(batch), self._network.device))
        except Exception as error:  # A missing compiler, a layer that cannot be traced, or a capture that is refused.
            if is_out_of_memory(error):
                raise
            self._compiled.drop(f"it failed here ({_cause(error)})")
        return not self._compiled.obstacle


def _cause(error: Exception) -> str:
    error = getattr(error, "inner_exception", error)  # The compiler wraps those of its back end.
    return " ".join([f"{type(error).__name__}:", *str(error).strip().splitlines()[:1]])[:200]


def _store(new: NewNodes) -> PoolStore:
    assert isinstance(new.store, PoolStore)
    return new.store


def _nodes(new: NewNodes) -> list[Node]:
    slots = _store(new).slots
    return [(new.tree.tokens[one.start], slots[np.append(one.ancestors, one.start)]) for one in new.branches]
