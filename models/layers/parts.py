"""What layers are given as they are built, and what they show to the engine."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Protocol

from torch import Tensor

from radixserve.errors import LoadError
from radixserve.models.weights import Weights
from radixserve.ops.base import Ops
from radixserve.ops.specs import DeltaHeads, Heads


class Indivisible(LoadError):
    """A layer cannot be split among so many shards."""


@dataclass(frozen=True)
class Shard:
    """This process's share of the weights, and how it joins its results to the other shares'."""

    rank: int = 0
    size: int = 1
    all_reduce: Callable[[Tensor], None] | None = None  # sums in place
    # Gives rank 0 so many columns of each rank's tensor, side by side.
    gather: Callable[[Tensor, Sequence[int]], Tensor] | None = None

    def spans(self, count: int, unit: int = 1) -> list[range]:
        """Each rank's share of so many rows or columns, which starts at a multiple of `unit`."""
        units = -(-count // unit)
        if units < self.size:
            groups = f", in groups of {unit}," if unit > 1 else ""
            raise Indivisible(f"A width of {count}{groups} cannot be split among {self.size} ranks.")
        bounds = [min(units * rank // self.size * unit, count) for rank in range(self.size + 1)]
        return [range(*pair) for pair in pairwise(bounds)]

    def span(self, count: int, unit: int = 1) -> range:
        return self.spans(count, unit)[self.rank]

    def heads(self, count: int) -> range:
        if count % self.size:
            raise Indivisible(f"{count} heads cannot be split evenly among {self.size} ranks.")
        return self.span(count)

    def key_heads(self, count: int) -> range:
        """With fewer than ranks, each rank has a copy of the one that its other heads read."""
        if self.size % count:
            return self.heads(count)
        head = self.rank * count // self.size
        return range(head, head + 1)


class Loadable(Protocol):
    size: int  # bytes on the device

    def load(self, weights: Weights) -> None: ...


class HoldsSlots(Protocol):
    heads: Heads
    store: Tensor  # set by the engine


class HoldsStates(Protocol):
    heads: DeltaHeads
    store: Tensor  # set by the engine


@dataclass
class Parts:
    """What a model's layers register with as they are built."""

    ops: Ops
    shard: Shard = field(default_factory=Shard)
    int8: bool = False  # whether 16-bit matrices are rounded as they load
    multiplied: int = 0  # weights that a token goes through
    loadable: list[Loadable] = field(default_factory=list)
    attention: list[HoldsSlots] = field(default_factory=list)
    recurrent: list[HoldsStates] = field(default_factory=list)
