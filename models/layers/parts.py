"""What layers are given as they are built, and what they show to the engine."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

from torch import Tensor

from radixserve.errors import LoadError
from radixserve.models.weights import Weights
from radixserve.ops.base import Ops
from radixserve.ops.specs import DeltaHeads, Heads


@dataclass(frozen=True)
class Shard:
    """This process's share of the weights, and how to sum a tensor, in place, over all shares."""

    rank: int = 0
    size: int = 1
    all_reduce: Callable[[Tensor], None] | None = None

    def span(self, count: int, unit: int = 1) -> range:
        """Its share of so many rows or columns, which starts at a multiple of `unit`."""
        units = -(-count // unit)
        if units < self.size:
            raise LoadError(f"A width of {count} cannot be split among {self.size} shards. Use fewer.")
        start, stop = (units * rank // self.size * unit for rank in (self.rank, self.rank + 1))
        return range(start, min(stop, count))

    def heads(self, count: int) -> int:
        if count % self.size:
            raise LoadError(f"{count} heads cannot be split evenly among {self.size} shards.")
        return count // self.size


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
