"""The cache for models with recurrent layers beside full ones."""

import math
from collections.abc import Collection, Iterable, Mapping

import numpy as np

from radixserve.cache.base import CacheRequest, MatchPrefixParams, MatchResult, RadixKey
from radixserve.cache.hybrid import HOT_SHARE, HybridCache
from radixserve.cache.lease import STATE_POOL, Lease
from radixserve.cache.pool import Slots
from radixserve.cache.states import States
from radixserve.cache.tree import Node

# Tokens between the states that a prompt leaves just in case, while more than this share of the pool is free.
STRIDE, STRIDE_FREE = 512, 0.25


class MambaRadixCache(HybridCache):
    """Resumes at a saved state, and drops the state that saves the least work.

    States are saved where `mark` says, and a lease that has published all its tokens leaves its own.
    """

    _POOLS = ("full", STATE_POOL)

    def __init__(self, capacity: Mapping[str, int]) -> None:
        super().__init__(capacity)
        self._state_pool = self._pools[STATE_POOL]
        self._states = States(int(HOT_SHARE * self._state_pool.capacity))
        if self._state_pool.capacity < 2:
            raise ValueError("The recurrent pool needs two states: a cached one, and a request's copy.")

    def match_prefix(self, params: MatchPrefixParams) -> MatchResult:
        match = super().match_prefix(params)
        lease = None if params.req is None else self._lease_of(params.req)
        if match.length:
            self._states.use(lease._node if lease and lease._node else self._find(params.key)[0])
            if lease and params.cow_mamba and self._finds_state(lease):
                self._give_state(lease)
        return match

    def mark(
        self,
        req: CacheRequest,
        key: RadixKey,
        span: range,
        returns: Collection[int],
        branches: Iterable[int],
        pins: Collection[int] = (),
    ) -> list[tuple[int, int]]:
        super().mark(req, key, span, returns, branches, pins)
        marks, pool = self._lease_of(req)._marks, self._state_pool
        for length in range(span.start - span.start % STRIDE + STRIDE, span.stop + 1, STRIDE):
            if length not in marks and pool.available > STRIDE_FREE * pool.capacity:
                marks[length] = pool.take_one()
        return [(length, slot) for length, slot in marks.items() if length - 1 in span]

    def publish(self, req: CacheRequest, key: RadixKey) -> None:
        super().publish(req, key)
        lease = self._lease_of(req)
        node, reached = lease._node or self._tree.root, []
        for length in sorted((each for each in lease._marks if each <= node.end), reverse=True):
            while node.parent and node.parent.end >= length:
                node = node.parent
            reached.append(node := self._tree.split(node, length))
        for node in reversed(reached):  # A state's worth depends on those before it.
            if self._attach(node, lease._marks.pop(node.end)) and self._tier:
                self._tier.save_state(key, node)

    def available_and_evictable_str(self) -> str:
        return f"{self._describe('full')}; {self._describe(STATE_POOL)}"

    def check_integrity(self) -> None:
        super().check_integrity()
        self._states.check(set(self._tree.root.subtree()))

    def _find(self, key: RadixKey) -> tuple[Node, int]:
        node, matched = super()._find(key)
        node = self._states.last(node.parent if node.parent and matched < node.end else node)
        return node, node.end

    def _keep(self, lease: Lease, length: int, worth: float) -> bool:
        if kept := bool(self._state_pool.available or self._evict_state(for_tokens=worth)):
            lease._marks[length] = self._state_pool.take_one()
        return kept

    def _evict_state(self, spare: Node | None = None, for_tokens: float = math.inf) -> bool:
        if (slot := self._states.evict(spare=spare, for_tokens=for_tokens)) is not None:
            self._state_pool.free_one(slot)
            self._evicted[STATE_POOL] += 1
        return slot is not None

    def _evict_from(self, pool: str, count: int) -> None:
        if pool != STATE_POOL:
            return super()._evict_from(pool, count)
        for _ in range(count):
            self._evict_state()

    def _room_for_requests(self, pool: str) -> int:
        return self._room(pool) - len(self._states.hot) * (pool == STATE_POOL)

    def _resume_slots(self, node: Node) -> Slots:
        return np.array([self._states.slot(node)] if node in self._states else [], np.int32)

    def _adopt(self, node: Node, loaded: Mapping[str, Slots]) -> None:
        super()._adopt(node, loaded)
        self._attach(node, int(loaded[STATE_POOL][0]))

    def _hold(self, node: Node) -> None:
        super()._hold(node)
        self._states.pin(node)

    def _let_go(self, node: Node) -> None:
        self._states.unpin(node)
        super()._let_go(node)

    def _protect(self, lease: Lease) -> None:
        if lease._node and lease._node in self._states:
            self._states.protect(lease._node)

    def _attach(self, node: Node, slot: int) -> bool:
        """Returns whether the node had no state."""
        if known := node in self._states:
            self._state_pool.free_one(slot)
            self._states.use(node)
        else:
            self._states.add(node, slot)
        return not known

    def _finds_state(self, lease: Lease) -> bool:
        if len(lease._state):
            return True
        source = lease._node if lease.length else None
        spare = self._room_for_requests(STATE_POOL) - (source is not None and not self._states.keeps(source))
        return spare > 0 and (source is None or source in self._states)

    def _give_state(self, lease: Lease) -> None:
        """The copy needs no lock and no wait: whatever may overwrite its source comes after it."""
        if not self._state_pool.available:
            self._evict_state(spare=lease._node)
        super()._give_state(lease)
        if lease._node and lease.length:
            self._order_copy(
                None, STATE_POOL, np.array([self._states.use(lease._node)], np.int32), lease._state
            )

    def _trim(self, leaf: Node, count: int) -> Slots:
        if leaf in self._states:
            self._state_pool.free_one(self._states.remove(leaf))
        return super()._trim(leaf, count)

    def _cached(self, pool: str) -> list[Slots]:
        return [np.array(self._states.slots(), np.int32)] if pool == STATE_POOL else super()._cached(pool)

    def _evictable_in(self, pool: str) -> int:
        return len(self._states) - len(self._states.pinned) if pool == STATE_POOL else self._evictable()

    def _close(self, lease: Lease) -> None:
        node = lease._node
        if node and len(lease._state) and node.end == lease.length > 0 and node not in self._states:
            self._states.add(node, int(lease._state[0]))
            lease._state = lease._state[:0]
            if self._tier and lease._key:
                self._tier.save_state(lease._key, node)
        # A request that is turned away is matched again each step, and must not cost a copy each time.
        self._new_orders = [
            order
            for order in self._new_orders
            if order.action != "copy" or order.target[0] not in lease._state
        ]
        super()._close(lease)
