"""What the caches share whose requests cannot always resume at any token."""

import math
from abc import abstractmethod
from collections.abc import Collection, Iterable

from radixserve.cache.base import CacheRequest, RadixKey
from radixserve.cache.lease import Lease
from radixserve.cache.radix import RadixCache

# A branch this close behind another resume point is cheaper to compute again than to keep.
MIN_GAP = 8
# A point that this many requests have resumed at, such as a system prompt's end, is hot. Losing it would cost
# each later request its whole prefix, so new requests wait instead of taking its room, up to this share.
HOT_RESUMES, HOT_SHARE = 2, 1 / 8


class HybridCache(RadixCache):
    """Keeps what it takes to resume where requests are likely to return."""

    def mark(
        self,
        req: CacheRequest,
        key: RadixKey,
        span: range,
        returns: Collection[int],
        branches: Iterable[int],
        pins: Collection[int] = (),
    ) -> list[tuple[int, int]]:
        lease = self._lease_of(req)
        if lease._node and lease._published and not lease._started:
            lease._node.resumes += 1
            if lease._node.resumes >= HOT_RESUMES:
                self._protect(lease)
        lease._started = True
        _, from_tree = self._tree.walk(lease._node or self._tree.root, key.namespace, bytes(key))
        for length in sorted({*returns, *pins, *branches, from_tree}):
            worthwhile = length in returns or length in pins or length >= lease._last_mark + MIN_GAP
            worth = math.inf if length in pins else length - lease._last_mark
            if length - 1 in span and worthwhile and self._keep(lease, length, worth):
                lease._last_mark = length
        return []

    @abstractmethod
    def _protect(self, lease: Lease) -> None:
        """Note that the point where the lease resumed is hot."""

    @abstractmethod
    def _keep(self, lease: Lease, length: int, worth: float) -> bool:
        """Add a resume point to the lease's marks, if there is room for one that saves so many tokens."""
