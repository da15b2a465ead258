"""Prefixes that are kept from eviction for a time."""

import math
from collections import Counter
from time import monotonic
from typing import TYPE_CHECKING

from radixserve.cache.tree import Node

if TYPE_CHECKING:
    from radixserve.cache.radix import RadixCache

PIN_SHARE = 1 / 4  # of each pool
MAX_PINS = 1024


class Pins:
    """A pin locks its prefix, and the window or state at its end. One that was granted is not displaced."""

    def __init__(self, cache: "RadixCache") -> None:
        self._cache = cache
        self._soonest = math.inf
        self.until: dict[Node, float] = {}
        self.taken = Counter[str]()  # of each pool

    def add(self, node: Node, seconds: float) -> bool:
        self.expire()
        if node not in self.until:
            costs, pools = self._costs(node), self._cache._pools
            if len(self.until) == MAX_PINS or any(
                self.taken[pool] + cost > PIN_SHARE * pools[pool].capacity for pool, cost in costs.items()
            ):
                return False
            self._count(node, 1)
            self.taken.update(costs)
            self._cache._hold(node)
        self.until[node] = until = max(monotonic() + seconds, self.until.get(node, 0))
        self._soonest = min(self._soonest, until)
        return True

    def expire(self) -> None:
        if self.until and (now := monotonic()) >= self._soonest:
            for node in [node for node, until in self.until.items() if until <= now]:
                self._remove(node)
            self._soonest = min(self.until.values(), default=math.inf)

    def give_way(self) -> bool:
        """Drop the pin that would end first, of those that nothing else locks. False if there is none."""
        if not self.until:
            return False
        self._remove(min(self.until, key=lambda node: (node.locks > 1, self.until[node])))
        return True

    def _remove(self, node: Node) -> None:
        del self.until[node]
        self._count(node, -1)
        self.taken.subtract(self._costs(node))
        self._cache._let_go(node)

    def _costs(self, node: Node) -> dict[str, int]:
        """What a new pin would add. Tokens that pins share count once, and their windows for each."""
        shared = next((each.end for each in node.lineage() if each.pins), 0)
        others = {pool: node.end - self._cache._first(pool, node.end) for pool in self._cache._pools}
        return others | {"full": node.end - shared}

    @staticmethod
    def _count(node: Node, change: int) -> None:
        for each in node.lineage():
            each.pins += change
