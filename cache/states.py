"""The recurrent pool's cached states, and the order in which they go."""

import heapq
import itertools
from collections import OrderedDict
from dataclasses import dataclass

from radixserve.cache.tree import Node


@dataclass(slots=True)
class _Saved:
    slot: int
    base: int = 0  # the floor when it was last used
    entry: int = 0  # the one entry of the heap that counts


class States:
    """Each belongs to the end of a node. They go by Cao and Irani's GreedyDual rule.

    A state's worth is the tokens that it saves, which are those since the state before it, on top of the
    floor at its last use. Each eviction raises the floor to what was evicted, so unused states age out.
    It also adds to the worth of the next state down, so a path is thinned evenly.

    The `most_hot` states that were protected last are never evicted, and nor are pinned ones.
    """

    def __init__(self, most_hot: int) -> None:
        self.hot: OrderedDict[Node, None] = OrderedDict()
        self.pinned: set[Node] = set()  # none of them hot
        self._most_hot = most_hot
        self._saved: dict[Node, _Saved] = {}
        self._heap: list[tuple[int, int, Node]] = []  # worths that may since have grown
        self._entries = itertools.count()
        self._floor = 0

    def __contains__(self, node: Node | None) -> bool:
        return node in self._saved

    def __len__(self) -> int:
        return len(self._saved)

    def slots(self) -> list[int]:
        return [saved.slot for saved in self._saved.values()]

    def slot(self, node: Node) -> int:
        return self._saved[node].slot

    def keeps(self, node: Node) -> bool:
        return node in self.hot or node in self.pinned

    def last(self, node: Node) -> Node:
        """The nearest node with a state, from this one up, or else the root."""
        while node.parent and node not in self._saved:
            node = node.parent
        return node

    def add(self, node: Node, slot: int) -> None:
        self._saved[node] = _Saved(slot)
        self.use(node)

    def use(self, node: Node) -> int:
        saved = self._saved[node]
        saved.base = self._floor
        self._queue(node)
        if len(self._heap) > 2 * len(self._saved) + 16:
            self._heap = sorted(filter(self._counts, self._heap))
        return saved.slot

    def protect(self, node: Node) -> None:
        if node in self.pinned:
            return
        self.hot[node] = None
        self.hot.move_to_end(node)
        if len(self.hot) > self._most_hot:
            self.use(self.hot.popitem(last=False)[0])

    def pin(self, node: Node) -> None:
        self.hot.pop(node, None)
        self.pinned.add(node)

    def unpin(self, node: Node) -> None:
        self.pinned.remove(node)
        self.use(node)

    def remove(self, node: Node) -> int:
        self.hot.pop(node, None)
        return self._saved.pop(node).slot

    def evict(self, *, spare: Node | None = None, for_tokens: float = float("inf")) -> int | None:
        """The slot of the state of least worth, unless it is worth more than a new one `for_tokens`."""
        slot, spared = None, []
        while self._heap:
            worth, _, node = top = heapq.heappop(self._heap)
            if not self._counts(top) or self.keeps(node):
                continue
            if node is spare:
                spared.append(top)
            elif self._worth(node) > worth:
                self._queue(node)
            elif worth > self._floor + for_tokens:
                spared.append(top)
                break
            else:
                self._floor, slot = max(self._floor, worth), self.remove(node)
                break
        for top in spared:
            heapq.heappush(self._heap, top)
        return slot

    def check(self, nodes: set[Node]) -> None:
        queued = {entry[2] for entry in self._heap if self._counts(entry)}
        assert queued | self.hot.keys() | self.pinned == self._saved.keys() <= nodes, (
            "a state is never evicted, or has left the tree"
        )

    def _worth(self, node: Node) -> int:
        assert node.parent
        return self._saved[node].base + node.end - self.last(node.parent).end

    def _queue(self, node: Node) -> None:
        self._saved[node].entry = entry = next(self._entries)
        heapq.heappush(self._heap, (self._worth(node), entry, node))

    def _counts(self, entry: tuple[int, int, Node]) -> bool:
        return entry[2] in self._saved and self._saved[entry[2]].entry == entry[1]
