"""What the caches share whose requests cannot always resume at any token."""

from abc import abstractmethod
from collections.abc import Collection, Iterable

from radixserve.cache.base import CacheRequest, RadixKey
from radixserve.cache.lease import Lease
from radixserve.cache.radix import RadixCache

# A branch this close behind another resume point is cheaper to compute again than to keep.
MIN_GAP = 8


class HybridCache(RadixCache):
    """Keeps what it takes to resume where requests are likely to return."""

    def mark(
        self, req: CacheRequest, key: RadixKey, span: range, returns: Collection[int], branches: Iterable[int]
    ) -> list[tuple[int, int]]:
        lease = self._lease_of(req)
        _, from_tree = self._tree.walk(lease._node or self._tree.root, key.namespace, bytes(key))
        for length in sorted({*returns, *branches, from_tree}):
            worthwhile = length in returns or length >= lease._last_mark + MIN_GAP
            if length - 1 in span and worthwhile and self._keep(lease, length):
                lease._last_mark = length
        return []

    @abstractmethod
    def _keep(self, lease: Lease, length: int) -> bool:
        """Add a resume point to the lease's marks, if there is room."""
