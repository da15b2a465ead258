"""What the scheduler knows of a cache."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from radixserve.cache.lease import STATE_POOL, WINDOW_POOL, Lease, Leases
from radixserve.cache.picture import Box
from radixserve.cache.pool import SlotPool, Slots
from radixserve.orders import Action, Order
from radixserve.prefix import RadixKey

# Tokens that a decoding request may write before it gives up the window slots behind it.
SLIDE_TOKENS = 128
NEVER = 2**31


class CacheRequest(Protocol):
    """A request, as far as a cache cares."""

    lease: Lease | None


@dataclass(frozen=True, slots=True)
class MatchPrefixParams:
    """With `req`, the match is locked and becomes the start of a new `req.lease`.

    With `cow_mamba`, a matched recurrent state is copied into a state of `req`'s own, and the cached
    one stays as it is. Without it, or with no state to spare, `allocate` does that, and fails if the
    state has been evicted since: release and match again. Caches that hold no states ignore it.
    """

    key: RadixKey
    req: CacheRequest | None = None
    cow_mamba: bool = False


@dataclass(frozen=True, slots=True)
class MatchResult:
    """The tokens that need not be computed, and their slots in the full pool."""

    length: int
    slots: Slots


@dataclass(eq=False, slots=True)
class Lookup:
    """What a waiting request knows of the tier. It brings a new one each time that it joins the queue."""

    pending: bool = False
    start: int = 0  # tokens that the pools held
    length: int = 0  # tokens that the tier holds
    tier: str = ""
    good_until: float = 0  # in evicted tokens
    spent: bool = False  # whether it has had its one load
    loaded: range = range(0)  # the positions that this brought
    least_gain: int = 1

    def gains(self, matched: int) -> bool:
        """Whether a load is worth waiting for, when the pools hold so many tokens."""
        return not self.spent and self.length >= matched + self.least_gain


class Explanation(NamedTuple):
    """Lengths of a key's prefixes."""

    cached: int = 0  # where a request could resume
    matched: int = 0  # in the tree
    seen: int = 0  # in the tree now or earlier
    extends: bool = False  # whether an earlier request ended there, and so did not part from this one


class PoolUsage(NamedTuple):
    capacity: int
    available: int
    evictable: int
    pinned: int
    evicted: int  # since the start


class BasePrefixCache(ABC):
    """Owns the numbering of every slot. A request goes through match_prefix, allocate, publish, release.

    `capacity` is a number of slots, or the size of each pool by name: "full", "window", "recurrent".
    In the window pool's layers a token sees the last `window` tokens, itself included, or if `chunked`,
    those since the last multiple of `window`.
    """

    def __init__(self, capacity: int | Mapping[str, int], window: int = 0, chunked: bool = False) -> None:
        self._window, self._chunked = window, chunked
        self.publish_interval = min(SLIDE_TOKENS, window) or NEVER  # in tokens, for a decoding request
        sizes = capacity if isinstance(capacity, Mapping) else {"full": capacity}
        self._pools = {name: SlotPool(size) for name, size in sizes.items()}
        self._token_pools = {name: pool for name, pool in self._pools.items() if name != STATE_POOL}
        self._leases = Leases(len(self._token_pools))
        self._new_orders: list[Order] = []
        self._open_orders: dict[int, Lease] = {}  # those that a lease waits for
        self._order_count = 0
        self._leaving: set[Lease] = set()  # released, but kept until their orders are done
        self._evicted = Counter[str]()

    @abstractmethod
    def match_prefix(self, params: MatchPrefixParams) -> MatchResult:
        """Find the longest prefix of the key at which a request can resume, and mark it as used."""

    @abstractmethod
    def probe(self, key: RadixKey) -> int:
        """The length that match_prefix would find. Splits, refreshes and allocates nothing."""

    @abstractmethod
    def publish(self, req: CacheRequest, key: RadixKey) -> None:
        """Offer other requests `key`, the tokens computed so far into `req`'s first slots.

        Where the cache holds them already, the lease switches to those slots and frees its own. It
        gives up the window slots that its next token cannot see.
        """

    def mark(
        self,
        req: CacheRequest,
        key: RadixKey,
        span: range,
        returns: Collection[int],
        branches: Iterable[int],
        pins: Collection[int] = (),
    ) -> list[tuple[int, int]]:
        """Choose where others may resume, before the positions `span` of `key` are computed.

        Requests are expected back at the lengths `returns`, and waiting ones part from this one at
        `branches`. `pins` are to be pinned. Gives the states to save on the way: after how many tokens,
        and where.
        """
        return []

    def pin(self, key: RadixKey, seconds: float) -> bool:
        """Keep a prefix for so long. False if no request could resume at its end, or pins are at their limit.

        Pins give way, in `has_room` and `allocate`, to a lone request that does not fit beside them.
        """
        return False

    def look_up(self, key: RadixKey, lookup: Lookup) -> bool:
        """Ask the tier for a waiting request's key. False while the request should wait for the tier."""
        return True

    def fetch(self, req: CacheRequest, key: RadixKey, lookup: Lookup) -> bool:
        """If the tier holds more than `req` has just matched, release `req`, and load that into the tree."""
        return False

    @property
    def transferring(self) -> bool:
        """Whether a tier has orders to finish."""
        return False

    def explain(self, key: RadixKey) -> Explanation:
        """Changes nothing."""
        return Explanation()

    def usage(self) -> dict[str, PoolUsage]:
        return {
            name: PoolUsage(
                pool.capacity,
                pool.available,
                self._evictable_in(name),
                self._pinned(name),
                self._evicted[name],
            )
            for name, pool in self._pools.items()
        }

    def picture(self) -> list[Box]:
        return []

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
        if STATE_POOL in self._pools and not self._room(STATE_POOL):
            return 0
        return min(map(self._room, self._token_pools))

    def has_room(self, req: CacheRequest, tokens: int, at_once: int) -> bool:
        """Whether `req` can start, and `tokens` more be allocated, `at_once` of them unpublished."""
        lease, needs = self._lease_of(req), dict.fromkeys(self._token_pools, tokens)
        if self._window:
            needs[WINDOW_POOL] = min(tokens, at_once + self._window - (lease.length - lease._oldest))
        while not self._finds_state(lease) or any(self._room_for_requests(p) < n for p, n in needs.items()):
            if not self._give_way():
                return False
        return True

    def allocate(self, req: CacheRequest, length: int) -> bool:
        """Grow the lease to `length` tokens, evicting as needed. False, with no change, if it cannot."""
        lease = self._lease_of(req)
        if length <= lease.length:
            return True
        while not (self._finds_state(lease) and self._make_room(length - lease.length)):
            if not self._give_way():
                return False
        if STATE_POOL in self._pools and not len(lease._state):
            self._give_state(lease)
        self._take(self._leases.extend(lease, length))
        return True

    def allocate_next(self, leases: Sequence[Lease]) -> bool:
        """One more slot for each lease, all at once. False, with no change, if they do not all fit.

        Each must have been through `allocate`.
        """
        if not self._make_room(len(leases)):
            return False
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
        evicted = self._evicted.copy()  # A flush is no sign of pressure.
        self.evict(self._evictable())
        self._evicted = evicted
        return True

    def take_orders(self) -> list[Order]:
        """The orders issued since the last call. Report each to finish_order when it is done."""
        orders, self._new_orders = self._new_orders, []
        return orders

    def finish_order(self, order_id: int, length: int = 0, tier: str = "") -> None:
        if not (lease := self._open_orders.pop(order_id, None)):
            return
        lease._orders -= 1
        if lease.ready and lease in self._leaving:
            self._leaving.remove(lease)
            self._close(lease)

    def check_integrity(self) -> None:
        """Assert that every slot is free, cached or held by a request, exactly once."""
        for name, pool in self._pools.items():
            held = (lease._own(name) for lease in self._leases)
            pool.check([*self._cached(name), *self._loading(name), *held])

    def _cached(self, pool: str) -> list[Slots]:
        return []

    def _loading(self, pool: str) -> list[Slots]:
        return []

    def _pinned(self, pool: str) -> int:
        return 0

    def _give_way(self) -> bool:
        """Find more room for a request that does not fit. False if there is no more."""
        return False

    def _evictable_in(self, pool: str) -> int:
        return 0 if pool == STATE_POOL else self._evictable()

    def _evict_from(self, pool: str, count: int) -> None:
        self.evict(count)

    def _room(self, pool: str) -> int:
        return self._pools[pool].available + self._evictable_in(pool)

    def _room_for_requests(self, pool: str) -> int:
        return self._room(pool)

    def _describe(self, pool: str) -> str:
        available, capacity = self._pools[pool].available, self._pools[pool].capacity
        return (
            f"{pool} pool: {available:,} available + {self._evictable_in(pool):,} evictable of {capacity:,}"
        )

    def _make_room(self, count: int) -> bool:
        """Have `count` slots available for tokens. False, with no change, if there cannot be."""
        if count > min(map(self._room_for_requests, self._token_pools)):
            return False
        for name, pool in self._token_pools.items():
            if count > pool.available:
                self._evict_from(name, count - pool.available)
        return True

    def _finds_state(self, lease: Lease) -> bool:
        return STATE_POOL not in self._pools or bool(len(lease._state) or self._room(STATE_POOL))

    def _give_state(self, lease: Lease) -> None:
        lease._state = np.array([self._pools[STATE_POOL].take_one()], np.int32)

    def _oldest(self, position: int) -> int:
        """The first position that window layers see from this one."""
        return position - position % self._window if self._chunked else max(position + 1 - self._window, 0)

    def _first(self, pool: str, length: int) -> int:
        """The first position that a request needs of a pool, to resume at `length`. A state is the last's."""
        return length - 1 if pool == STATE_POOL else self._oldest(length) if pool == WINDOW_POOL else 0

    def _slide(self, lease: Lease, length: int) -> Slots:
        """Take from a lease the window slots that no token from `length` on can see."""
        behind = lease.slots(WINDOW_POOL)[lease._oldest : self._oldest(length)]
        slots, behind[:] = behind.copy(), -1
        lease._oldest += len(slots)
        return slots

    def _take(self, table: Slots) -> None:
        for row, pool in enumerate(self._token_pools.values()):
            pool.take(table[row])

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
        for name, pool in self._pools.items():
            pool.free(lease._own(name))
        self._leases.remove(lease)

    def _order_copy(self, lease: Lease | None, pool: str, source: Slots, target: Slots) -> None:
        """Have slots copied. A lease waits, and keeps all it holds and locks, until that is done."""
        order_id = self._order("copy", pool, source, target)
        if lease:
            self._open_orders[order_id] = lease
            lease._orders += 1

    def _order(
        self,
        action: Action,
        pool: str,
        source: Slots,
        target: Slots,
        key: RadixKey | None = None,
        start: int = 0,
    ) -> int:
        self._order_count += 1
        self._new_orders.append(
            Order(self._order_count, action, pool, source.copy(), target.copy(), key, start)
        )
        return self._order_count
