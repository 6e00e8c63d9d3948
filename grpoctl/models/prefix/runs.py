"""A pass over prefix trees as recurrent layers need it: batches of unbroken runs, each going on from a state."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..transfer import send
from .attention import NewNodes
from .states import Memory, State, States

# A fork this soon after the last state gets none, and each branch goes over those nodes again. That saves calls, and
# keeps gradients out of the layers' steps for single tokens, which work in place.
SHORTEST = 16
PADDING = 0.25  # The most of a batch's width that a run may leave empty.


class Run(NamedTuple):
    """Nodes by their places in the pass, each the child of the one before. It waits for `level` runs above it."""

    places: list[int]
    before: State | None
    level: int
    after: State | None = None


class Batch(NamedTuple):
    """Runs that go through a layer together, and their `places` [runs, width], padded on the right."""

    runs: list[Run]
    places: Tensor


Mix = Callable[[Tensor, Memory], tuple[Tensor, Memory]]
"""A layer: from inputs [rows, tokens, width] and the memory before them to the outputs and the memory after."""


class Runs:
    """The plan of one pass, which all its recurrent layers follow."""

    def __init__(self, new_nodes: Sequence[NewNodes], device: torch.device) -> None:
        runs: list[Run] = []
        self._kept: set[State] = set()
        size = 0
        for new in new_nodes:
            states = new.store.states if new.store else States()
            runs += _runs_of(new, states, size - new.start)
            self._kept.update(states.after.values())
            size += new.size
        self._batches: list[Batch] = []
        outputs: list[int] = []  # For each output of the batches, its node's place. Padding has none.
        for batch, width in _batched(runs):
            padded = [run.places + run.places[-1:] * (width - len(run.places)) for run in batch]
            self._batches.append(Batch(batch, send(padded, device)))
            outputs += [place for run in batch for place in run.places + [-1] * (width - len(run.places))]
        sources = {place: index for index, place in enumerate(outputs)}
        self._sources = send([sources[place] for place in range(size)], device)

    def through(self, layer: object, mix: Mix, hidden: Tensor) -> Tensor:
        """The outputs [nodes, width] of `mix` for the inputs `hidden`. `layer` names its part of each state."""
        passing: dict[State, Memory] = {}  # Kept on the plan, these would hold the graph that holds the plan.
        outputs = []
        for runs, places in self._batches:
            before = [passing.get(run.before) or run.before.layers[layer] for run in runs if run.before]
            stacked = {name: torch.stack([one[name] for one in before]) for name in before[0]} if before else {}
            out, after = mix(hidden.index_select(0, places.flatten()).unflatten(0, places.shape), stacked)
            outputs.append(out.flatten(0, 1))
            for run, *tensors in zip(runs, *after.values(), strict=True):
                if run.after:
                    passing[run.after] = dict(zip(after, tensors, strict=True))
        for state in self._kept.intersection(passing):
            state.layers[layer] = passing[state]
        return torch.cat(outputs).index_select(0, self._sources)


def _runs_of(new: NewNodes, states: States, shift: int) -> Iterator[Run]:
    """Cut the branches at forks and where a state is wanted. A pass that wants none keeps none."""
    wanted, states.wanted = states.wanted, set()
    forks = {int(branch.ancestors[-1]) for branch in new.branches if len(branch.ancestors)}
    cuts = sorted(forks | wanted)
    # For a node, the start of any run that goes on from it.
    starts = {-1: Run([], None, 0)} | {node: Run([], state, 0) for node, state in states.after.items()}
    for branch in new.branches:
        run, first = starts[int(branch.ancestors[-1]) if len(branch.ancestors) else -1], branch.start
        for last in [*cuts[bisect_left(cuts, first) : bisect_left(cuts, branch.stop - 1)], branch.stop - 1]:
            run = run._replace(places=[*run.places, *range(first + shift, last + 1 + shift)])
            if last in wanted or (last in forks and len(run.places) >= SHORTEST):
                yield run._replace(after=(state := State()))
                run = Run([], state, run.level + 1)
                if wanted:
                    states.after[last] = state
            elif last not in forks:
                yield run
            starts[last], first = run, last + 1


def _batched(runs: Sequence[Run]) -> Iterator[tuple[list[Run], int]]:
    """Batches with their widths. Padding would spoil the state after a run, so only the tree's last runs get any."""
    alike: dict[tuple[int, int, bool], list[Run]] = defaultdict(list)
    last: dict[bool, list[Run]] = defaultdict(list)
    for run in runs:
        (alike[run.level, len(run.places), not run.before] if run.after else last[not run.before]).append(run)
    for (_, width, _), batch in sorted(alike.items()):
        yield batch, width
    for waiting in last.values():
        while waiting:
            width = max(2, *(len(run.places) for run in waiting))
            least = width - max(SHORTEST, PADDING * width)
            yield [run for run in waiting if len(run.places) >= least], width
            waiting = [run for run in waiting if len(run.places) < least]
