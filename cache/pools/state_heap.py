"""The checkpoints of the state pool, and the order in which they are evicted."""

import heapq
import itertools
from collections import OrderedDict
from dataclasses import dataclass

from radixserve.cache.tree import Node


@dataclass(slots=True)
class _Checkpoint:
    slot: int
    floor: int = 0  # the heap's floor when the checkpoint was last used
    entry: int = 0  # the number of its one valid entry in the heap


class StateHeap:
    """Evicts checkpoints by Cao and Irani's GreedyDual rule.

    A checkpoint's worth is the number of tokens that it saves, which are those since the checkpoint before
    it, plus the floor at its last use. Each eviction raises the floor to the evicted worth, so checkpoints
    that nobody uses age out. An eviction also adds to the worth of the next checkpoint down the tree, so a
    long prefix is thinned out evenly.

    Pinned checkpoints are never evicted, and nor are the `most_hot` that were protected last.
    """

    def __init__(self, most_hot: int) -> None:
        self.hot: OrderedDict[Node, None] = OrderedDict()
        self.pinned: set[Node] = set()  # A pinned checkpoint is never in `hot` too.
        self._most_hot = most_hot
        self._checkpoints: dict[Node, _Checkpoint] = {}
        self._heap: list[tuple[int, int, Node]] = []  # (worth, entry, node); a worth may have grown since
        self._entries = itertools.count()
        self._floor = 0

    def __contains__(self, node: Node) -> bool:
        return node in self._checkpoints

    def __len__(self) -> int:
        return len(self._checkpoints)

    def slots(self) -> list[int]:
        return [checkpoint.slot for checkpoint in self._checkpoints.values()]

    def slot(self, node: Node) -> int:
        return self._checkpoints[node].slot

    def keeps(self, node: Node) -> bool:
        """Whether the node's checkpoint is safe from eviction."""
        return node in self.hot or node in self.pinned

    def nearest(self, node: Node) -> Node:
        """The nearest node with a checkpoint, from this node upwards, or else the root."""
        while node.parent and node not in self._checkpoints:
            node = node.parent
        return node

    def add(self, node: Node, slot: int) -> None:
        self._checkpoints[node] = _Checkpoint(slot)
        self.touch(node)

    def touch(self, node: Node) -> None:
        self._checkpoints[node].floor = self._floor
        self._push(node)
        if len(self._heap) > 2 * len(self._checkpoints) + 16:
            self._heap = sorted(filter(self._is_valid, self._heap))

    def protect(self, node: Node) -> None:
        if node in self.pinned:
            return
        self.hot[node] = None
        self.hot.move_to_end(node)
        if len(self.hot) > self._most_hot:
            self.touch(self.hot.popitem(last=False)[0])

    def pin(self, node: Node) -> None:
        self.hot.pop(node, None)
        self.pinned.add(node)

    def unpin(self, node: Node) -> None:
        self.pinned.remove(node)
        self.touch(node)

    def remove(self, node: Node) -> int:
        """Forget the node's checkpoint, and return its slot."""
        self.hot.pop(node, None)
        return self._checkpoints.pop(node).slot

    def evict(self, spare: Node | None, at_most: float) -> int | None:
        """Remove the checkpoint of least worth other than `spare`'s, and return its slot.

        Returns None if that checkpoint is worth more than a new one that saves `at_most` tokens.
        """
        slot, spared = None, []
        while self._heap:
            worth, _, node = top = heapq.heappop(self._heap)
            if not self._is_valid(top) or self.keeps(node):
                continue
            if node is spare:
                spared.append(top)
            elif self._worth(node) > worth:
                self._push(node)
            elif worth > self._floor + at_most:
                spared.append(top)
                break
            else:
                self._floor, slot = max(self._floor, worth), self.remove(node)
                break
        for top in spared:
            heapq.heappush(self._heap, top)
        return slot

    def check(self, nodes: set[Node]) -> None:
        queued = {entry[2] for entry in self._heap if self._is_valid(entry)}
        assert queued | self.hot.keys() | self.pinned == self._checkpoints.keys(), "a state is never evicted"
        assert self._checkpoints.keys() <= nodes, "a state has left the tree"

    def _worth(self, node: Node) -> int:
        assert node.parent
        return self._checkpoints[node].floor + node.end - self.nearest(node.parent).end

    def _push(self, node: Node) -> None:
        self._checkpoints[node].entry = entry = next(self._entries)
        heapq.heappush(self._heap, (self._worth(node), entry, node))

    def _is_valid(self, entry: tuple[int, int, Node]) -> bool:
        _, number, node = entry
        return node in self._checkpoints and self._checkpoints[node].entry == number
