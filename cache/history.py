"""Which prefixes have been in the cache, so that /cache/explain can tell an evicted one from a new one."""

import numpy as np
from numpy.typing import NDArray

from radixserve.prefix import RadixKey

TABLE_BITS = 20
_SHIFT = 64 - TABLE_BITS


class History:
    """A fixed-size table of prefixes' hashes, with no tokens. New hashes overwrite old ones.

    A prefix's hash is the sum of its tokens, each times a random weight for its position. The complement of
    a hash records that a request ended with that prefix.
    """

    def __init__(self) -> None:
        self._table = np.zeros(2**TABLE_BITS, np.uint64)
        self._weights = np.empty(0, np.uint64)  # one for each position
        self._random = np.random.default_rng()

    def add(self, key: RadixKey, start: int) -> None:
        """Record the key's prefixes that are longer than `start`, and that a request ended with the key."""
        hashes = self._hashes(key)[start:]
        self._table[hashes >> _SHIFT] = hashes
        self._table[~hashes[-1:] >> _SHIFT] = ~hashes[-1:]

    def longest(self, key: RadixKey) -> tuple[int, bool]:
        """The length of the key's longest known prefix, and whether a request ended there."""
        hashes = self._hashes(key)
        (known,) = (self._table[hashes >> _SHIFT] == hashes).nonzero()
        if not len(known):
            return 0, False
        end = ~hashes[known[-1]]
        return int(known[-1]) + 1, bool(self._table[end >> _SHIFT] == end)

    def _hashes(self, key: RadixKey) -> NDArray[np.uint64]:
        tokens = np.frombuffer(bytes(key), np.uint32) + np.uint64(1)
        if len(tokens) > len(self._weights):
            more = self._random.integers(2**64, size=len(tokens), dtype=np.uint64)
            self._weights = np.concatenate([self._weights, more])
        tokens *= self._weights[: len(tokens)]
        tokens[:1] += np.uint64(hash((key.namespace,)) % 2**64)
        return tokens.cumsum()
