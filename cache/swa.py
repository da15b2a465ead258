"""The cache for models with sliding or chunked layers beside full ones."""

from collections.abc import Mapping

import numpy as np

from radixserve.cache.base import CacheRequest, MatchPrefixParams, MatchResult, RadixKey
from radixserve.cache.hybrid import HOT_SHARE, HybridCache
from radixserve.cache.lease import WINDOW_POOL, Lease
from radixserve.cache.pool import Slots
from radixserve.cache.tree import Node
from radixserve.cache.windows import HOT, Windows


class SWARadixCache(HybridCache):
    """Resumes at any token whose window is whole. Window entries far from a branch or an end go first."""

    _POOLS = ("full", WINDOW_POOL)

    def __init__(self, capacity: Mapping[str, int], window: int, chunked: bool = False) -> None:
        if window < 1:
            raise ValueError(f"A window has at least one token, not {window}.")
        super().__init__(capacity, window, chunked)
        self._windows = Windows(
            capacity["full"], self._pools[WINDOW_POOL], int(HOT_SHARE * capacity[WINDOW_POOL])
        )

    def match_prefix(self, params: MatchPrefixParams) -> MatchResult:
        match = super().match_prefix(params)
        oldest = self._oldest(match.length)
        entries = self._windows.of(match.slots[oldest:])
        self._windows.hold(entries)
        self._windows.favour(entries)
        if params.req is None:
            self._windows.let_go(entries)
        else:
            lease = self._lease_of(params.req)
            table, lease._oldest = lease.slots(WINDOW_POOL), oldest
            table[:oldest], table[oldest:] = -1, entries
        return match

    def publish(self, req: CacheRequest, key: RadixKey) -> None:
        lease, end = self._lease_of(req), len(key.token_ids)
        start = lease._published
        super().publish(req, key)
        table = lease.slots(WINDOW_POOL)
        self._windows.offer(lease.slots()[start:end], table[start:end])
        if self._tier:
            self._tier.save(WINDOW_POOL, key, start, lease.slots())
        for length in [length for length in lease._marks if length <= end]:
            del lease._marks[length]
            self._windows.favour(table[self._oldest(length) : length])
        if len(behind := self._slide(lease, end)):
            self._windows.let_go(behind)

    def available_and_evictable_str(self) -> str:
        return f"{self._describe('full')}; {self._describe(WINDOW_POOL)}"

    def check_integrity(self) -> None:
        super().check_integrity()
        held = [self._held(lease) for lease in self._leases]
        for lease, entries in zip(self._leases, held, strict=True):
            assert lease._oldest == self._oldest(lease._published), "a lease holds the wrong window"
            tokens = lease.slots()[lease._oldest : lease._published]
            assert np.array_equal(entries, self._windows.of(tokens)), "a lease's window is out of date"
        tokens = np.concatenate(self._cached("full"))
        pinned = map(self._resume_slots, self._pins.until)
        self._windows.check(tokens, np.concatenate([tokens[:0], *held, *pinned]))

    def _find(self, key: RadixKey) -> tuple[Node, int]:
        node, matched = super()._find(key)
        # A request can resume only at the end of a run of entries that is long enough, or is the first.
        (gaps,) = (self._windows.of(self._tree.slots(node)[:matched]) < 0).nonzero()
        if not len(gaps) or gaps[-1] < self._oldest(matched):
            return node, matched
        if self._chunked:  # Each chunk starts afresh.
            length = int(gaps[gaps.searchsorted(self._oldest(matched))])
        else:
            length = int(gaps[np.diff(gaps, prepend=-self._window) >= self._window][-1])
        while node.parent and node.parent.end >= length:
            node = node.parent
        return node, length

    def _keep(self, lease: Lease, length: int, worth: float) -> bool:
        lease._marks[length] = -1
        return True

    def _protect(self, lease: Lease) -> None:
        self._windows.favour(self._held(lease), HOT)

    def _room_for_requests(self, pool: str) -> int:
        return self._room(pool) - self._windows.hot * (pool == WINDOW_POOL and len(self._leases) > 1)

    def _held(self, lease: Lease) -> Slots:
        return lease.slots(WINDOW_POOL)[lease._oldest : lease._published]

    def _beside(self, pool: str, slots: Slots) -> Slots:
        return self._windows.of(slots) if pool == WINDOW_POOL else slots

    def _window_tokens(self, node: Node) -> Slots:
        return self._tree.slots(node)[self._oldest(node.end) :]

    def _resume_slots(self, node: Node) -> Slots:
        return self._windows.of(self._window_tokens(node))

    def _adopt(self, node: Node, loaded: Mapping[str, Slots]) -> None:
        super()._adopt(node, loaded)
        self._windows.offer(self._window_tokens(node), entries := loaded[WINDOW_POOL])
        self._windows.favour(entries)
        self._windows.let_go(entries)

    def _hold(self, node: Node) -> None:
        super()._hold(node)
        self._windows.hold(entries := self._resume_slots(node))
        self._windows.favour(entries)

    def _let_go(self, node: Node) -> None:
        self._windows.let_go(self._resume_slots(node))
        super()._let_go(node)

    def _trim(self, leaf: Node, count: int) -> Slots:
        slots = super()._trim(leaf, count)
        self._windows.forget(slots)
        return slots

    def _cached(self, pool: str) -> list[Slots]:
        slots = super()._cached(pool)
        if pool != WINDOW_POOL:
            return slots
        entries = self._windows.of(np.concatenate(slots))
        return [entries[entries >= 0]]

    def _evictable_in(self, pool: str) -> int:
        return self._windows.evictable if pool == WINDOW_POOL else self._evictable()

    def _evict_from(self, pool: str, count: int) -> None:
        if pool == WINDOW_POOL:
            self._windows.evict(count)
            self._evicted[pool] += count
        else:
            self.evict(count)

    def _close(self, lease: Lease) -> None:
        self._windows.favour(self._held(lease))
        self._windows.let_go(self._held(lease))
        super()._close(lease)
