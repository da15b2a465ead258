"""The cache for --disable-radix-cache."""

from radixserve.cache.base import BasePrefixCache
from radixserve.cache.lease import CacheRequest
from radixserve.cache.protocol import MatchPrefixParams, MatchResult
from radixserve.prefix import RadixKey


class ChunkCache(BasePrefixCache):
    """Reuses nothing. A request keeps its slots from chunk to chunk, and frees them all when it ends."""

    def match_prefix(self, params: MatchPrefixParams) -> MatchResult:
        return self._coordinator.match_prefix(params)  # Nothing ever enters the tree, so nothing matches.

    def probe(self, key: RadixKey) -> int:
        return 0

    def publish(self, req: CacheRequest, key: RadixKey) -> None:
        self._coordinator.slide(self._coordinator.leases.of(req), len(key.token_ids))

    def evict(self, count: int) -> int:
        return 0

    def drop(self, key: RadixKey) -> bool:
        return True

    def would_share(self, key: RadixKey, computing: RadixKey) -> bool:
        return False

    def available_and_evictable_str(self) -> str:
        return str(self._coordinator)
