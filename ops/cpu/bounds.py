"""Has a batch's indices checked against what operations index with them, before those run."""

from typing import NamedTuple

from radixserve.ops.batch import Batch
from radixserve.ops.cpu import _core


class Vocabulary(NamedTuple):
    size: int

    def check(self, batch: Batch) -> None:
        _core.check_range("Token id", batch.token_ids, self.size)


class Slots(NamedTuple):
    pool: str
    size: int
    window: int
    chunked: bool

    def check(self, batch: Batch) -> None:
        if not (table := batch.tables.get(self.pool)):
            raise ValueError(f"Attention needs a batch with a slot table for the {self.pool} pool.")
        _core.check_slots(
            batch.positions, batch.sequences, table.starts, table.slots, table.shared, self.size, self.window,
            self.chunked,
        )  # fmt: skip


class States(NamedTuple):
    size: int

    def check(self, batch: Batch) -> None:
        if batch.states is None:
            raise ValueError("A delta net needs a batch with a state table.")
        _core.check_states(batch.sequences, batch.states.own, batch.states.saves, self.size)


Limit = Vocabulary | Slots | States


class Bounds:
    """For operations that run as they are added."""

    def require(self, batch: Batch, *limits: Limit) -> int:
        """Returns the rows of a tensor that has one for each token."""
        _core.check_tokens(batch.token_ids, batch.positions, batch.sequences, batch.outputs)
        for limit in limits:
            limit.check(batch)
        return len(batch.token_ids)


class RecordedBounds(Bounds):
    """Layers of one pool have the same limits, so a step is checked once, however deep the model."""

    def __init__(self, max_tokens: int) -> None:
        self._max_tokens = max_tokens
        self._limits: dict[tuple[type, Limit], Limit] = {}  # Tuples of different classes can be equal.

    def require(self, batch: Batch, *limits: Limit) -> int:
        self._limits |= {(type(limit), limit): limit for limit in limits}
        return self._max_tokens

    def check(self, batch: Batch) -> None:
        super().require(batch, *self._limits.values())
