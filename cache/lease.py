"""What requests hold in a cache, and the one table that lists their slots."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np

from radixserve.cache.pool import Slots
from radixserve.cache.tree import Node

if TYPE_CHECKING:
    from radixserve.cache.base import RadixKey

# This pool has one state for each request. All others have one slot for each token.
STATE_POOL = "recurrent"
# In this one, a request holds slots only for the tokens that it can still see.
WINDOW_POOL = "window"


class Lease:
    """What one request holds in a cache. Only the cache makes and changes leases."""

    def __init__(self, pools: Sequence[str]) -> None:
        self.length = 0  # tokens that have slots
        self.start = 0  # where they are in the cache's slot table
        self._pools = pools
        self._table = np.empty((len(pools), 0), np.int32)  # its part of that table, with room to grow
        self._room = 0
        self._state = np.empty(0, np.int32)
        self._node: Node | None = None  # the locked prefix; slots after it are the lease's own
        self._key: RadixKey | None = None  # that prefix, once the lease has added to it
        self._resumed = 0  # tokens that it matched
        self._orders = 0
        self._oldest = 0  # the first position with a slot in the window pool
        self._marks: dict[int, int] = {}  # resume points yet to be published, and the state saved at each
        self._last_mark = 0
        self._started = False

    @property
    def ready(self) -> bool:
        """False while an order has yet to fill its slots."""
        return not self._orders

    def slots(self, pool: str = "full") -> Slots:
        """Each token's slot, -1 before the window, or the request's state. Valid until the next change."""
        return self._state if pool == STATE_POOL else self._table[self._pools.index(pool), : self.length]

    @property
    def _published(self) -> int:
        return self._node.end if self._node else 0

    def _own(self, pool: str) -> Slots:
        """What it holds of a pool, and the cache does not."""
        if pool == STATE_POOL:
            return np.array([*self._state, *self._marks.values()], np.int32) if self._marks else self._state
        return self.slots(pool)[max(self._published, self._oldest if pool == WINDOW_POOL else 0) :]


class Leases:
    """The open leases. Their slots lie side by side in one table, so that a step copies none."""

    def __init__(self, pools: int) -> None:
        self.table = np.empty((pools, 0), np.int32)
        self._open: set[Lease] = set()
        self._used = 0  # columns handed out, some to leases that have since moved or closed

    def __contains__(self, lease: Lease) -> bool:
        return lease in self._open

    def __iter__(self) -> Iterator[Lease]:
        return iter(self._open)

    def __len__(self) -> int:
        return len(self._open)

    def add(self, lease: Lease) -> None:
        self._open.add(lease)

    def remove(self, lease: Lease) -> None:
        self._open.remove(lease)
        lease._table = lease._table[:, : lease.length].copy()  # or it would keep an old table alive

    def extend(self, lease: Lease, length: int) -> Slots:
        """Lengthen a lease, and return its new columns to be filled."""
        if length > lease._room:
            self._enlarge(lease, length)
        start, lease.length = lease.length, length
        return lease._table[:, start:length]

    def append(self, leases: Sequence[Lease], slots: Slots) -> None:
        """Lengthen each lease by one column of `slots`."""
        for lease in leases:
            if lease.length == lease._room:
                self._enlarge(lease, lease.length + 1)
            lease.length += 1
        ends = np.fromiter([lease.start + lease.length for lease in leases], np.intp, len(leases))
        self.table[:, ends - 1] = slots

    def _enlarge(self, lease: Lease, length: int) -> None:
        lease._room, moving = length + length // 2, [lease]
        if self._used + lease._room > self.table.shape[1]:
            self.table = np.empty((len(self.table), 2 * sum(each._room for each in self._open)), np.int32)
            self._used, moving = 0, list(self._open)
        for each in moving:
            each.start, self._used = self._used, self._used + each._room
            held, each._table = each._table[:, : each.length], self.table[:, each.start : self._used]
            each._table[:, : each.length] = held
