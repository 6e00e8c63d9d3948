"""What recurrent layers remember after a node, kept between forward passes."""

from collections.abc import Callable, Container
from dataclasses import dataclass, field

from torch import Tensor

Memory = dict[tuple[str, int], Tensor]
"""One layer's convolution inputs and recurrent states, by their kind and their number in transformers' cache."""


@dataclass(eq=False)
class State:
    """The memory of each recurrent layer after one node, and how many passes it has been kept for."""

    layers: dict[object, Memory] = field(default_factory=dict)
    age: int = 0

    def replace(self, change: Callable[[Tensor], Tensor]) -> None:
        for memory in self.layers.values():
            memory.update({name: change(tensor) for name, tensor in memory.items()})


@dataclass(eq=False)
class States:
    """The states `after` some of a tree's nodes. The next pass adds those that are `wanted`, and those at its forks.

    One state can take as much memory as the keys of a thousand tokens, so there are few.
    """

    after: dict[int, State] = field(default_factory=dict)
    wanted: set[int] = field(default_factory=set)

    def keep_only(self, nodes: Container[int]) -> None:
        """Call this after each pass."""
        self.after = {node: state for node, state in self.after.items() if node in nodes}
        for state in self.after.values():
            state.age += 1
            if state.age == 2:  # It is a view, which would keep alive the states of all that ran beside it.
                state.replace(Tensor.clone)
