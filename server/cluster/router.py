"""Chooses a replica for each request. It needs no Ray, and knows the caches only by what it sent them."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from radixserve.cache.tree import Node, Tree
from radixserve.prefix import TOKEN_BYTES

# The tree holds one hash for a block of this many tokens, so it is small and keeps no prompt.
BLOCK_TOKENS = 16
MAX_BLOCKS, MAX_NODES = 2**24, 2**18
# It remembers this many times the pools' size: text is counted in tokens only roughly.
MEMORY = 2
# A replica is overloaded with more open requests than the others' mean, by this share and some slack.
EXCESS = 0.5
# Moving a conversation wastes its prefix. A copy of a shared prefix soon pays for itself.
OWN_SLACK, SHARED_SLACK = 8, 4
# It is crowded if it has lately taken more new tokens than the mean, by this share of its pool.
CROWDING = 0.15

_WEIGHTS = np.random.default_rng(0).integers(2**64, size=BLOCK_TOKENS, dtype=np.uint64)


class Prompt(NamedTuple):
    """What a request is routed by."""

    tokens: bytes = b""  # int32 ids, or text, of which four bytes count as a token
    salt: str | None = None
    key: str | None = None  # its prompt_cache_key


def _blocks(tokens: bytes) -> bytes:
    count = len(tokens) // (TOKEN_BYTES * BLOCK_TOKENS)
    rows = np.frombuffer(tokens, np.uint32, count * BLOCK_TOKENS).reshape(count, BLOCK_TOKENS)
    return ((rows @ _WEIGHTS) >> np.uint64(32)).astype(np.uint32).tobytes()


def _paths(prompt: Prompt) -> list[tuple[str, bytes]]:
    """Where the tree has a prompt and its key: a namespace and blocks for each. A key is one block."""
    names = [xxhash.xxh3_128_hexdigest(ascii(each).encode()) for each in (prompt[1:2], prompt[1:])]
    return [(names[0], _blocks(prompt.tokens)), (names[1], bytes(TOKEN_BYTES if prompt.key else 0))]


class Router:
    """Sends a request to the replica that its key names, or else to the one that holds its longest prefix.

    If that one is overloaded, the holders of the next longest prefix are tried, and so on up to the root,
    which all hold. A key names the replicas that it has been sent to. Replicas start out `up`.
    """

    def __init__(self, replicas: int, pool_tokens: int) -> None:
        self.up = np.ones(replicas, np.bool_)
        self.open = np.zeros(replicas, np.int64)  # requests
        self._pool = pool_tokens / BLOCK_TOKENS
        self._capacity = min(int(MEMORY * replicas * self._pool), MAX_BLOCKS)
        self._taken = np.zeros(replicas)  # new blocks, which fade as the pools turn over
        self._tree = Tree()
        self._holders: dict[Node, int] = {}  # a bit for each replica

    @property
    def remembered(self) -> int:
        """Tokens."""
        return self._tree.size * BLOCK_TOKENS

    def choose(self, prompt: Prompt) -> int | None:
        """Changes nothing. None if no replica is up."""
        for holders, shared in self._preferences(prompt):
            members = self._members(holders) & self.up
            if shared and members.any():
                members &= self._taken <= self._taken[self.up].mean() + CROWDING * self._pool
            if members.any() and not self._overloaded(members, SHARED_SLACK if shared else OWN_SLACK):
                return self._idlest(members)
        return self._idlest(self.up) if self.up.any() else None

    def begin(self, replica: int, prompt: Prompt) -> None:
        """Note that a request was sent. Call `end` when it is over."""
        self.open[replica] += 1
        new = sum(self._insert(replica, *path) for path in _paths(prompt))
        self._taken *= np.exp(-new / (len(self.up) * self._pool))
        self._taken[replica] += new
        tree = self._tree
        while tree.size > self._capacity or len(self._holders) > MAX_NODES:
            leaf = tree.coldest_leaf()
            tree.trim(leaf, leaf.size if tree.size <= self._capacity else tree.size - self._capacity)
            if not leaf.size:
                del self._holders[leaf]

    def end(self, replica: int) -> None:
        self.open[replica] -= 1

    def forget(self, replica: int) -> None:
        """Its cache is empty now."""
        others = ~(1 << replica)
        self._holders = {node: holders & others for node, holders in self._holders.items()}
        self._taken[replica] = 0

    def _preferences(self, prompt: Prompt) -> Iterator[tuple[int, bool]]:
        """Sets of replicas, best first, and whether what they hold is common to many conversations."""
        (node, matched), (key, _) = (self._tree.walk(self._tree.root, *path) for path in _paths(prompt))
        prefixes: dict[int, bool] = {}
        for each in node.lineage():
            prefixes.setdefault(self._holders[each], each.end <= matched and len(each.children) > 1)
        if named := self._holders.get(key):
            yield from ((holders & named, False) for holders in [*prefixes, named])
        yield from prefixes.items()

    def _members(self, holders: int) -> NDArray[np.bool_]:
        packed = np.frombuffer(holders.to_bytes(len(self.up) // 8 + 1, "little"), np.uint8)
        return np.unpackbits(packed, count=len(self.up), bitorder="little").view(np.bool_)

    def _overloaded(self, members: NDArray[np.bool_], slack: int) -> bool:
        """They share one allowance, so that a very hot prefix spreads until no replica is left idle."""
        ours, others = self.open[members], self.open[self.up & ~members]
        if not len(others):
            return False
        mean = others.mean()
        return bool((ours.min() - mean) * len(ours) > EXCESS * mean + slack)

    def _idlest(self, members: NDArray[np.bool_]) -> int:
        (idlest,) = (members & (self.open == self.open[members].min())).nonzero()
        return int(idlest[self._taken[idlest].argmin()])

    def _insert(self, replica: int, namespace: str, blocks: bytes) -> int:
        """Gives the number of blocks that are new to the replica."""
        tree, holders, bit = self._tree, self._holders, 1 << replica
        entered, matched = tree.walk(tree.root, namespace, blocks)
        if (node := tree.split(entered, matched)) is not entered:
            holders[node] = holders[entered]
        if rest := blocks[matched * TOKEN_BYTES :]:
            node = tree.append(node, namespace, rest, np.empty(len(rest) // TOKEN_BYTES, np.int32))
            holders[node] = 0
        else:
            tree.touch(node)
        new = 0
        for each in node.lineage():
            if holders[each] & bit:
                break
            holders[each] |= bit
            new += each.size
        return new
