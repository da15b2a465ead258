"""What the scheduler knows of a cache."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

import numpy as np

from radixserve.cache.lease import STATE_POOL, Lease, Leases
from radixserve.cache.pool import SlotPool, Slots


@dataclass(frozen=True, slots=True)
class RadixKey:
    """Token ids, and a namespace that shares nothing with any other."""

    token_ids: Sequence[int] | Slots
    namespace: str | None = None

    def __bytes__(self) -> bytes:
        return np.asarray(self.token_ids, np.int32).tobytes()


class CacheRequest(Protocol):
    """A request, as far as a cache cares."""

    lease: Lease | None


@dataclass(frozen=True, slots=True)
class MatchPrefixParams:
    """With `req`, the match is locked and becomes the start of a new `req.lease`.

    With `cow_mamba`, a matched recurrent state is copied into a state of `req`'s own. Caches that
    hold no states ignore it.
    """

    key: RadixKey
    req: CacheRequest | None = None
    cow_mamba: bool = False


@dataclass(frozen=True, slots=True)
class MatchResult:
    """The tokens that need not be computed, and their slots in the full pool."""

    length: int
    slots: Slots


@dataclass(frozen=True, slots=True)
class Order:
    """Bytes for the engine to move."""

    id: int
    action: Literal["copy"]
    pool: str
    source: Slots
    target: Slots


class BasePrefixCache(ABC):
    """Owns the numbering of every slot. A request goes through match_prefix, allocate, publish, release.

    `capacity` is a number of slots, or the size of each pool by name: "full", "window", "recurrent".
    """

    def __init__(self, capacity: int | Mapping[str, int]) -> None:
        sizes = capacity if isinstance(capacity, Mapping) else {"full": capacity}
        self._pools = {name: SlotPool(size) for name, size in sizes.items()}
        self._token_pools = {name: pool for name, pool in self._pools.items() if name != STATE_POOL}
        self._leases = Leases(len(self._token_pools))
        self._new_orders: list[Order] = []
        self._open_orders: dict[int, Lease] = {}
        self._order_count = 0
        self._leaving: set[Lease] = set()  # released, but kept until their orders are done

    @abstractmethod
    def match_prefix(self, params: MatchPrefixParams) -> MatchResult:
        """Find the longest prefix of the key at which a request can resume, and mark it as used."""

    @abstractmethod
    def probe(self, key: RadixKey) -> int:
        """The length that match_prefix would find. Splits, refreshes and allocates nothing."""

    @abstractmethod
    def publish(self, req: CacheRequest, key: RadixKey) -> None:
        """Offer other requests `key`, the tokens computed so far into `req`'s first slots.

        Where the cache holds them already, the lease switches to those slots and frees its own.
        """

    @abstractmethod
    def evict(self, count: int) -> int:
        """Free the slots of `count` unlocked tokens, or of all there are. Returns how many."""

    @abstractmethod
    def drop(self, key: RadixKey) -> bool:
        """Forget the key's last token and all that follows it. False, with no change, if it is in use."""

    @abstractmethod
    def available_and_evictable_str(self) -> str:
        """Describe the pools, for logs and errors."""

    @abstractmethod
    def would_share(self, key: RadixKey, computing: RadixKey) -> bool:
        """Whether all of `key` becomes reusable once another request has published `computing`."""

    @abstractmethod
    def _evictable(self) -> int:
        """Tokens that evict can free."""

    def room(self) -> int:
        """Tokens that can be allocated, with eviction. 0 while there is no state for a new request."""
        states = self._pools.get(STATE_POOL)
        return 0 if states and not states.available else self._available() + self._evictable()

    def allocate(self, req: CacheRequest, length: int) -> bool:
        """Grow the lease to `length` tokens, evicting as needed. False, with no change, if it cannot."""
        lease = self._lease_of(req)
        if length <= lease.length:
            return True
        states = None if len(lease._state) else self._pools.get(STATE_POOL)
        missing = length - lease.length - self._available()
        if missing > self._evictable() or (states and not states.available):
            return False
        if missing > 0:
            self.evict(missing)
        self._take(self._leases.extend(lease, length))
        if states:
            lease._state = np.empty(1, np.int32)
            states.take(lease._state)
        return True

    def allocate_next(self, leases: Sequence[Lease]) -> bool:
        """One more slot for each lease, all at once. False, with no change, if they do not all fit.

        Each must have been through `allocate`.
        """
        missing = len(leases) - self._available()
        if missing > self._evictable():
            return False
        if missing > 0:
            self.evict(missing)
        slots = np.empty((len(self._token_pools), len(leases)), np.int32)
        self._take(slots)
        self._leases.append(leases, slots)
        return True

    def slot_table(self, pool: str = "full") -> Slots:
        """Every lease's slots, each from its `start` on. Valid until the cache's next change."""
        slots: Slots = self._leases.table[list(self._token_pools).index(pool)]
        return slots

    def release(self, req: CacheRequest) -> None:
        """End the lease. What it published stays cached, and the rest is freed."""
        lease, req.lease = self._lease_of(req), None
        if lease.ready:
            self._close(lease)
        else:
            self._leaving.add(lease)

    def flush(self) -> bool:
        """Forget everything. False, with no change, while any request holds a lease."""
        if self._leases:
            return False
        self.evict(self._evictable())
        return True

    def take_orders(self) -> list[Order]:
        """The orders issued since the last call. Report each to finish_order when it is done."""
        orders, self._new_orders = self._new_orders, []
        return orders

    def finish_order(self, order_id: int) -> None:
        lease = self._open_orders.pop(order_id)
        lease._orders -= 1
        if lease.ready and lease in self._leaving:
            self._leaving.remove(lease)
            self._close(lease)

    def check_integrity(self) -> None:
        """Assert that every slot is free, cached or held by a request, exactly once."""
        tables = [*self._cached_slots(), *(lease._own() for lease in self._leases)]
        for row, pool in enumerate(self._token_pools.values()):
            pool.check(table[row] for table in tables)
        if states := self._pools.get(STATE_POOL):
            states.check(lease._state for lease in self._leases)

    def _cached_slots(self) -> list[Slots]:
        return []

    def _available(self) -> int:
        return min(pool.available for pool in self._token_pools.values())

    def _take(self, table: Slots) -> None:
        for row, pool in enumerate(self._token_pools.values()):
            pool.take(table[row])

    def _free(self, table: Slots) -> None:
        for row, pool in enumerate(self._token_pools.values()):
            pool.free(table[row])

    def _lease_of(self, req: CacheRequest) -> Lease:
        if req.lease is None or req.lease not in self._leases:
            raise ValueError("The request holds no lease here. Pass it to match_prefix first.")
        return req.lease

    def _open(self, req: CacheRequest) -> Lease:
        if req.lease is not None:
            raise ValueError("The request holds a lease already. Release it before matching again.")
        req.lease = Lease(tuple(self._token_pools))
        self._leases.add(req.lease)
        return req.lease

    def _close(self, lease: Lease) -> None:
        self._leases.remove(lease)
        self._free(lease._own())
        if len(lease._state):
            self._pools[STATE_POOL].free(lease._state)

    def _order_copy(self, lease: Lease, pool: str, source: Slots, target: Slots) -> None:
        """Have slots copied. The lease waits, and keeps all it holds and locks, until that is done."""
        self._order_count += 1
        self._new_orders.append(Order(self._order_count, "copy", pool, source.copy(), target.copy()))
        self._open_orders[self._order_count] = lease
        lease._orders += 1
