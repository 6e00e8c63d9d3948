"""Replaying a function's kernels as CUDA graphs, which costs the host one call however many there are."""

from collections.abc import Callable

import torch
from torch import Tensor


class CudaGraphs:
    """Calls `run`, which has no result, through one graph for each shape of its input.

    A graph holds bare addresses. It sees what is written in place, and must be dropped before anything that `run`
    uses moves. torch.compile's own CUDA graphs are kept by thread, and would compile anew for each new pool.
    """

    def __init__(self, run: Callable[[Tensor], None], stream: torch.cuda.Stream) -> None:
        self._run, self._stream = run, stream
        self._memory = torch.cuda.graph_pool_handle()  # Shared, as replays never overlap and leave nothing in it.
        self._graphs: dict[torch.Size, tuple[torch.cuda.CUDAGraph, Tensor]] = {}

    def __call__(self, inputs: Tensor) -> None:
        if inputs.shape not in self._graphs:
            self._graphs[inputs.shape] = self._run_and_capture(inputs), inputs
            return
        graph, captured_inputs = self._graphs[inputs.shape]
        captured_inputs.copy_(inputs)
        graph.replay()

    def _run_and_capture(self, inputs: Tensor) -> torch.cuda.CUDAGraph:
        graph, usual = torch.cuda.CUDAGraph(), torch.cuda.current_stream(inputs.device)
        self._stream.wait_stream(usual)
        with torch.cuda.stream(self._stream):
            try:
                self._run(inputs)  # A capture computes nothing, and may neither compile nor tune kernels.
            finally:
                usual.wait_stream(self._stream)
            # In the default mode, a learner on another thread could not allocate meanwhile.
            with torch.cuda.graph(graph, self._memory, self._stream, capture_error_mode="thread_local"):
                self._run(inputs)
        return graph
