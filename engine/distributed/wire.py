"""What a follower needs of a step, as a message."""

from typing import NamedTuple

import numpy as np

from radixserve.engine.distributed.link import Message
from radixserve.engine.step import Step
from radixserve.ops.batch import Batch, Ints, SlotTable, StateTable


class Copy(NamedTuple):
    """The one kind of order that there is without tiers."""

    pool: str
    source: Ints
    target: Ints


class Wire:
    """Slot tables list every running token, so each end keeps them, and only their changes are sent."""

    def __init__(self) -> None:
        self._tables: dict[str, Ints] = {}

    def pack(self, step: Step) -> Message:
        b = step.batch
        arrays = [b.token_ids, b.positions, b.sequences, b.outputs]
        for pool, table in b.tables.items():
            known, places = self._table(pool, len(table.slots)), table.starts[b.sequences] + b.positions
            used = slice(table.starts.min(), places.max() + 1) if len(places) else slice(0, 0)
            changed = used.start + np.flatnonzero(table.slots[used] != known[used]).astype(np.int32)
            known[changed] = slots = table.slots[changed]
            arrays += [changed, slots, table.starts, table.shared]
        if b.states:
            arrays += [b.states.own, b.states.saves]
        for order in step.orders:
            arrays += [order.source, order.target]
        facts = {
            "tables": {pool: len(table.slots) for pool, table in b.tables.items()},
            "states": bool(b.states),
            "copies": [order.pool for order in step.orders],
        }
        return Message(facts, arrays)

    def unpack(self, message: Message) -> tuple[Batch, list[Copy]]:
        facts, take = message.facts, iter(message.arrays).__next__
        batch = Batch(take(), take(), take(), take(), {})
        for pool, length in facts["tables"].items():
            known, changed = self._table(pool, length), take()
            known[changed] = take()
            batch.tables[pool] = SlotTable(known, take(), take())
        if facts["states"]:
            batch.states = StateTable(take(), take())
        return batch, [Copy(pool, take(), take()) for pool in facts["copies"]]

    def _table(self, pool: str, length: int) -> Ints:
        if pool not in self._tables or len(self._tables[pool]) != length:
            self._tables[pool] = np.zeros(length, np.int32)
        return self._tables[pool]
