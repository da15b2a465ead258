"""The cache for models whose layers all attend to every earlier token."""

from collections.abc import Mapping

import numpy as np

from radixserve.cache.base import BasePrefixCache, CacheRequest, MatchPrefixParams, MatchResult, RadixKey
from radixserve.cache.lease import Lease
from radixserve.cache.pool import Slots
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

    def match_prefix(self, params: MatchPrefixParams) -> MatchResult:
        tree = self._tree
        node = tree.split(*self._find(params.key))
        tree.touch(node)
        slots = tree.slots(node)
        if params.req is not None:
            lease = self._open(params.req)
            self._leases.extend(lease, node.end)
            lease.slots()[:] = slots
            lease._node, lease._last_mark = node, node.end
            tree.lock(node)
        return MatchResult(node.end, slots)

    def probe(self, key: RadixKey) -> int:
        return self._find(key)[1]

    def publish(self, req: CacheRequest, key: RadixKey) -> None:
        tree, lease, tokens, length = self._tree, self._lease_of(req), bytes(key), len(key.token_ids)
        if length > lease.length:
            raise ValueError(f"The key has {length:,} tokens, but only {lease.length:,} have slots.")
        held = lease._node or tree.root
        if length <= held.end:
            return
        node = tree.split(*tree.walk(held, key.namespace, tokens))
        if node is not held:
            duplicates = lease.slots()[held.end : node.end]
            self._pools["full"].free(duplicates)
            duplicates[:] = tree.slots(node, held.end)
        if node.end < length:
            slots = lease.slots()[node.end : length].copy()
            node = tree.append(node, key.namespace, tokens[node.end * TOKEN_BYTES :], slots)
        tree.lock(node)
        tree.unlock(held)
        lease._node = node

    def evict(self, count: int) -> int:
        left = freed = max(min(count, self._evictable()), 0)
        while left:
            left -= len(self._trim(self._tree.coldest_leaf(), left))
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
        self._tree.check([lease._node for lease in self._leases if lease._node])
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
