"""Orders for the storage below the pools: what to save there, and when a request should wait to load."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from radixserve.cache.base import Action, Lookup, RadixKey
from radixserve.cache.lease import STATE_POOL, WINDOW_POOL
from radixserve.cache.pool import Slots
from radixserve.cache.tree import Node, common_tokens

if TYPE_CHECKING:
    from radixserve.cache.radix import RadixCache

BLOCK_TOKENS = 64
# Once this share of the pool has been evicted, the tier may hold much that an answer did not know of.
STALE_SHARE = 1 / 4
# What the tier has lost of a prefix in use is saved again, this many blocks with each request.
MENDED_BLOCKS = 16

Answer = Callable[[int, str], None]  # takes an order's length and tier


@dataclass(eq=False, slots=True)
class _Fetch:
    """A prefix on its way up. It joins the tree whole, or not at all."""

    key: RadixKey
    node: Node  # what the tree had of it, locked
    lookup: Lookup
    slots: dict[str, Slots] = field(default_factory=dict)
    waiting: int = 0
    failed: bool = False


def _cut(key: RadixKey, length: int) -> RadixKey:
    """A copy that no caller can change."""
    return RadixKey(np.frombuffer(bytes(key), np.int32, length), key.namespace)


class Tier:
    """Every whole block is saved as it is published, so eviction never waits for a write."""

    def __init__(self, cache: "RadixCache", block: int) -> None:
        self._cache, self._block = cache, block
        self._least_gain = max(block // 4, 1)  # Fewer tokens are sooner computed than waited for.
        self._finding = 0
        self.open: dict[int, Answer | None] = {}
        self.fetches: list[_Fetch] = []

    @property
    def reading(self) -> bool:
        return bool(self._finding or self.fetches)

    def look_up(self, key: RadixKey, lookup: Lookup) -> bool:
        if lookup.pending or lookup.spent:
            return not lookup.pending
        cache, length = self._cache, len(key.token_ids)
        start, evicted = cache.probe(key), cache._evicted["full"]
        if length < max(start + self._least_gain, self._block):
            lookup.length = 0
            return True
        if any(self._shared(key, fetch.key) >= start + self._least_gain for fetch in self.fetches):
            return False
        if start >= lookup.start and evicted < lookup.good_until:
            return True
        lookup.start, lookup.good_until = start, evicted + STALE_SHARE * cache._pools["full"].capacity
        lookup.pending, lookup.least_gain = True, self._least_gain
        self._finding += 1
        self._order("find", "full", _cut(key, length), start, then=partial(self._found, lookup))
        return False

    def fetch(self, key: RadixKey, lookup: Lookup, matched: int) -> None:
        cache, tree, key = self._cache, self._cache._tree, _cut(key, lookup.length)
        lookup.start, lookup.spent = matched, True
        node = tree.split(*tree.walk(tree.root, key.namespace, bytes(key)))
        starts = {pool: cache._first(pool, lookup.length) for pool in cache._pools}
        starts["full"] = node.end
        counts = {pool: lookup.length - start for pool, start in starts.items()}
        tree.lock(node)
        if any(cache._room_for_requests(pool) < count for pool, count in counts.items()):
            return tree.unlock(node)
        self.fetches.append(fetch := _Fetch(key, node, lookup))
        lookup.pending = True
        for name, pool in cache._pools.items():
            if counts[name] > pool.available:
                cache._evict_from(name, counts[name] - pool.available)
            slots = fetch.slots[name] = np.empty(counts[name], np.int32)
            pool.take(slots)
            fetch.waiting += 1
            self._order("load", name, key, starts[name], slots, partial(self._loaded, fetch))

    def save(self, pool: str, key: RadixKey, start: int, slots: Slots) -> None:
        """Save the key's whole blocks that end after `start`. `slots` are its tokens' in the full pool."""
        first, last = self._floor(start), self._floor(len(key.token_ids))
        if first >= last:
            return
        key, slots = _cut(key, last), self._cache._beside(pool, slots[first:last])
        whole = (slots.reshape(-1, self._block) >= 0).all(axis=1)
        edges = self._block * np.flatnonzero(np.diff(whole, prepend=False, append=False))
        for low, high in edges.reshape(-1, 2).tolist():
            self._order("save", pool, _cut(key, first + high), first + low, slots[low:high])

    def save_state(self, key: RadixKey, node: Node) -> None:
        """Save the state at a node of the key, with the tokens since the last whole block."""
        cache, first, key = self._cache, self._floor(node.end), _cut(key, node.end)
        if not first or not len(state := cache._resume_slots(node)):
            return
        if first < node.end:
            self._order("save", "full", key, first, cache._tree.slots(node, first)[first - node.end :])
        self._order("save", STATE_POOL, key, node.end - 1, state)

    def refresh(self, key: RadixKey, resumed: int) -> None:
        """Tell the tier of a prefix's use, which it would not see while the pools hold that."""
        for pool in reversed(self._cache._pools):
            length = {STATE_POOL: resumed, WINDOW_POOL: self._floor(resumed)}.get(
                pool, self._floor(len(key.token_ids))
            )
            if length >= self._block:
                used, start = _cut(key, length), self._cache._first(pool, length)
                self._order("touch", pool, used, start, then=partial(self._mend, pool, used))

    def clear(self) -> None:
        self._order("clear", "full", RadixKey(()), 0)

    def _found(self, lookup: Lookup, length: int, tier: str) -> None:
        lookup.length, lookup.tier, lookup.pending = length, tier, False
        self._finding -= 1

    def _loaded(self, fetch: _Fetch, length: int, tier: str) -> None:
        cache, lookup = self._cache, fetch.lookup
        fetch.failed |= length < lookup.length
        fetch.waiting -= 1
        if fetch.waiting:
            return
        if fetch.failed:
            lookup.length = 0
            for pool, slots in fetch.slots.items():
                cache._pools[pool].free(slots)
        else:
            cache._adopt(cache._graft(fetch.node, fetch.key, fetch.slots["full"]), fetch.slots)
            lookup.loaded = range(lookup.start, lookup.length)
        cache._tree.unlock(fetch.node)
        self.fetches.remove(fetch)
        lookup.pending = False

    def _mend(self, pool: str, key: RadixKey, held: int, tier: str) -> None:
        if held == len(key.token_ids):
            return
        tree = self._cache._tree
        node, matched = tree.walk(tree.root, key.namespace, bytes(key))
        if pool != STATE_POOL:
            end = min(matched, held + MENDED_BLOCKS * self._block)
            self.save(pool, _cut(key, end), held, tree.slots(node))
        elif node.end == matched == len(key.token_ids):
            self.save_state(key, node)

    def _floor(self, length: int) -> int:
        return length - length % self._block

    @staticmethod
    def _shared(a: RadixKey, b: RadixKey) -> int:
        return common_tokens(bytes(a), bytes(b)) if a.namespace == b.namespace else 0

    def _order(
        self,
        action: Action,
        pool: str,
        key: RadixKey,
        start: int,
        slots: Slots | None = None,
        then: Answer | None = None,
    ) -> None:
        none = np.empty(0, np.int32)
        given = none if slots is None else slots
        source, target = (none, given) if action == "load" else (given, none)
        self.open[self._cache._order(action, pool, source, target, key, start)] = then
