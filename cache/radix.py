"""The cache for models whose layers all attend to every earlier token."""

from collections.abc import Mapping

import numpy as np

from radixserve.cache.base import (
    BasePrefixCache,
    CacheRequest,
    Explanation,
    Lookup,
    MatchPrefixParams,
    MatchResult,
    PoolUsage,
    RadixKey,
)
from radixserve.cache.history import History
from radixserve.cache.lease import Lease
from radixserve.cache.picture import Box, draw
from radixserve.cache.pins import Pins
from radixserve.cache.pool import Slots
from radixserve.cache.tier import BLOCK_TOKENS, Tier
from radixserve.cache.tree import TOKEN_BYTES, Node, Tree


class RadixCache(BasePrefixCache):
    """Resumes at any token, and evicts from the tail of the coldest leaf."""

    _POOLS: tuple[str, ...] = ("full",)

    def __init__(self, capacity: int | Mapping[str, int], window: int = 0, chunked: bool = False) -> None:
        super().__init__(capacity, window, chunked)
        if self._pools.keys() != set(self._POOLS):
            raise ValueError(
                f"{type(self).__name__} manages the pools {list(self._POOLS)}, not {list(self._pools)}."
            )
        self._tree = Tree()
        self._pins, self._history = Pins(self), History()
        self._tier: Tier | None = None

    def add_tier(self, block: int = BLOCK_TOKENS) -> None:
        """From now on, give orders to a tier that stores so many tokens at a time."""
        self._tier = Tier(self, block)

    def match_prefix(self, params: MatchPrefixParams) -> MatchResult:
        tree = self._tree
        node = tree.split(*self._find(params.key))
        tree.touch(node)
        slots = tree.slots(node)
        if params.req is not None:
            self._pins.expire()
            lease = self._open(params.req)
            self._leases.extend(lease, node.end)
            lease.slots()[:] = slots
            lease._node, lease._last_mark, lease._resumed = node, node.end, node.end
            tree.lock(node)
        return MatchResult(node.end, slots)

    def probe(self, key: RadixKey) -> int:
        return self._find(key)[1]

    def publish(self, req: CacheRequest, key: RadixKey) -> None:
        tree, lease, length = self._tree, self._lease_of(req), len(key.token_ids)
        if length > lease.length:
            raise ValueError(f"The key has {length:,} tokens, but only {lease.length:,} have slots.")
        held = lease._node or tree.root
        if length <= held.end:
            return
        lease._key = key = RadixKey(np.frombuffer(bytes(key), np.int32), key.namespace)
        lease._node = self._graft(held, key, lease.slots()[held.end : length])
        tree.lock(lease._node)
        tree.unlock(held)
        if self._tier:
            self._tier.save("full", key, held.end, lease.slots())

    def pin(self, key: RadixKey, seconds: float) -> bool:
        node, length = self._find(key)
        return 0 < length == len(key.token_ids) and self._pins.add(self._tree.split(node, length), seconds)

    def look_up(self, key: RadixKey, lookup: Lookup) -> bool:
        return not self._tier or self._tier.look_up(key, lookup)

    def fetch(self, req: CacheRequest, key: RadixKey, lookup: Lookup) -> bool:
        matched = self._lease_of(req).length
        if not (self._tier and lookup.gains(matched)):
            return False
        self.release(req)
        self._tier.fetch(key, lookup, matched)
        return True

    @property
    def transferring(self) -> bool:
        return bool(self._tier and self._tier.open)

    def finish_order(self, order_id: int, length: int = 0, tier: str = "") -> None:
        if self._tier and (then := self._tier.open.pop(order_id, None)):
            then(length, tier)
        super().finish_order(order_id)

    def explain(self, key: RadixKey) -> Explanation:
        node, matched = self._tree.walk(self._tree.root, key.namespace, bytes(key))
        seen, extends = self._history.longest(key)
        if matched >= seen:
            extends = (extends and matched == seen) or (0 < matched == node.end and not node.children)
        return Explanation(self.probe(key), matched, max(seen, matched), extends)

    def usage(self) -> dict[str, PoolUsage]:
        self._pins.expire()
        return super().usage()

    def picture(self) -> list[Box]:
        self._pins.expire()
        return draw(self._tree.root)

    def flush(self) -> bool:
        if self._leases or (self._tier and self._tier.fetches):
            return False
        while self._pins.give_way():
            pass
        self._history = History()
        if self._tier:
            self._tier.clear()
        return super().flush()

    def evict(self, count: int) -> int:
        self._pins.expire()
        left = freed = max(min(count, self._evictable()), 0)
        while left:
            left -= len(self._trim(self._tree.coldest_leaf(), left))
        self._evicted["full"] += freed
        return freed

    def drop(self, key: RadixKey) -> bool:
        tree = self._tree
        top, matched = tree.walk(tree.root, key.namespace, bytes(key))
        if matched < len(key.token_ids) or not matched:
            return True
        doomed = list(top.subtree())
        if any(node.locks for node in doomed):
            return False
        for node in reversed(doomed):
            self._trim(node, node.end - matched + 1)
        return True

    def would_share(self, key: RadixKey, computing: RadixKey) -> bool:
        return key.namespace == computing.namespace and bytes(computing).startswith(bytes(key))

    def available_and_evictable_str(self) -> str:
        return self._describe("full")

    def check_integrity(self) -> None:
        super().check_integrity()
        fetching = [fetch.node for fetch in self._tier.fetches] if self._tier else []
        self._tree.check(
            [*(lease._node for lease in self._leases if lease._node), *self._pins.until, *fetching]
        )
        assert self._pinned("full") == sum(node.size for node in self._tree.root.subtree() if node.pins)
        for lease in self._leases:
            cached = self._tree.slots(lease._node or self._tree.root)
            assert np.array_equal(lease.slots()[: len(cached)], cached), "a lease is out of date"

    def __str__(self) -> str:
        """The tree: a line a node, parents first, with the positions that it covers."""
        lines = [self.available_and_evictable_str()]
        for node in list(self._tree.root.subtree())[1:]:
            ids = np.frombuffer(node.tokens, np.int32)[:8].tolist()
            more, locked = "..." * (node.size > len(ids)), " locked" * (node.locks > 0)
            lines.append(f"{node.end - node.size}-{node.end}: {ids}{more}{locked}")
        return "\n".join(lines)

    def _find(self, key: RadixKey) -> tuple[Node, int]:
        """The longest prefix to resume at, and the node that it ends in."""
        return self._tree.walk(self._tree.root, key.namespace, bytes(key))

    def _graft(self, held: Node, key: RadixKey, slots: Slots) -> Node:
        """Put the key in the tree. `slots` follow `held`, and are switched to those that it has already."""
        tree, tokens = self._tree, bytes(key)
        node = tree.split(*tree.walk(held, key.namespace, tokens))
        if known := node.end - held.end:
            self._pools["full"].free(slots[:known])
            slots[:known] = tree.slots(node, held.end)
        if known < len(slots):
            node = tree.append(node, key.namespace, tokens[node.end * TOKEN_BYTES :], slots[known:].copy())
        return node

    def _beside(self, pool: str, slots: Slots) -> Slots:
        """A pool's slots, or -1, for the tree's tokens that have these in the full pool."""
        return slots

    def _resume_slots(self, node: Node) -> Slots:
        """The window or state at a node's end."""
        return node.slots[:0]

    def _adopt(self, node: Node, loaded: Mapping[str, Slots]) -> None:
        """Cache the window or state at a node's end, which has been loaded."""
        self._tree.touch(node)

    def _hold(self, node: Node) -> None:
        """Keep all that it takes to resume at a node's end."""
        self._tree.lock(node)

    def _let_go(self, node: Node) -> None:
        self._tree.unlock(node)

    def _pinned(self, pool: str) -> int:
        return self._pins.taken[pool]

    def _give_way(self) -> bool:
        pins = len(self._pins.until)
        self._pins.expire()
        alone = len(self._leases) == 1 and not (self._tier and self._tier.reading)
        return len(self._pins.until) < pins or (alone and self._pins.give_way())

    def _loading(self, pool: str) -> list[Slots]:
        return [fetch.slots[pool] for fetch in self._tier.fetches] if self._tier else []

    def _trim(self, leaf: Node, count: int) -> Slots:
        slots = self._tree.trim(leaf, count)
        self._pools["full"].free(slots)
        return slots

    def _evictable(self) -> int:
        return self._tree.size - self._tree.locked

    def _cached(self, pool: str) -> list[Slots]:
        return [node.slots for node in self._tree.root.subtree()]

    def _close(self, lease: Lease) -> None:
        super()._close(lease)
        self._tree.unlock(lease._node or self._tree.root)
        if lease._key:
            self._history.add(lease._key, lease._resumed)
            if self._tier:
                self._tier.refresh(lease._key, lease._resumed)
