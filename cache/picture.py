"""Draws the radix tree for the dashboard, as a bounded number of boxes that show no tokens."""

from typing import NamedTuple

from radixserve.cache.tree import Node

# The picture's resolution. A node smaller than one row or column is merged with its neighbours.
ROWS, COLUMNS = 100, 40


class Box(NamedTuple):
    """A node's box. Its width is the node's positions. Siblings share their parent's height by tokens."""

    start: int
    end: int
    top: float
    height: float
    tokens: int
    heat: float  # from 0 for the least recently used prefix to 1 for the latest
    pinned: bool
    branches: int  # more than 1 where several small branches are drawn as one box


def draw(root: Node) -> list[Box]:
    nodes = [root]
    for node in nodes:
        nodes += node.children.values()
    # For each node's whole subtree: the number of tokens, and the time of the last use.
    tokens = {node: len(node.slots) for node in nodes}
    used = {node: node.last_used for node in nodes}
    for node in reversed(nodes):
        if parent := node.parent:
            tokens[parent] += tokens[node]
            if used[node] > used[parent]:
                used[parent] = used[node]
    oldest, newest = min((used[node] for node in nodes[1:]), default=0), used[root]
    narrowest = max(node.end for node in nodes) / COLUMNS

    def heat(group: list[Node]) -> float:
        return (sum(used[node] for node in group) / len(group) - oldest) / max(newest - oldest, 1)

    boxes, stack = [], [(root, 0, 0.0, 1.0)]
    while stack:
        node, start, top, height = stack.pop()
        share = height / max(tokens[node] - len(node.slots), 1)
        large = [child for child in node.children.values() if tokens[child] * share >= 1 / ROWS]
        small = [child for child in node.children.values() if tokens[child] * share < 1 / ROWS]
        # A short node is drawn as part of its child, unless the tree branches or a pin ends there.
        if node.parent and (node.end - start >= narrowest or len(large) != 1 or node.pins > large[0].pins):
            size = node.end - start
            boxes.append(Box(start, node.end, top, height, size, heat([node]), node.pins > 0, 1))
            start = node.end
        for child in large:
            stack.append((child, start, top, tokens[child] * share))
            top += tokens[child] * share
        for pinned in (True, False):
            group = [child for child in small if (child.pins > 0) == pinned]
            size = sum(tokens[child] for child in group)
            if group and (pinned or size * share >= 0.1 / ROWS):
                end = sum(child.end for child in group) // len(group)
                boxes.append(Box(start, end, top, size * share, size, heat(group), pinned, len(group)))
            top += size * share
    return boxes
