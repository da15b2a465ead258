"""The cache that reuses nothing."""

import numpy as np

from radixserve.cache.base import BasePrefixCache, CacheRequest, MatchPrefixParams, MatchResult, RadixKey
from radixserve.cache.lease import WINDOW_POOL


class ChunkCache(BasePrefixCache):
    """A request keeps its slots from chunk to chunk, and frees them all when it ends."""

    def match_prefix(self, params: MatchPrefixParams) -> MatchResult:
        if params.req is not None:
            self._open(params.req)
        return MatchResult(0, np.empty(0, np.int32))

    def probe(self, key: RadixKey) -> int:
        return 0

    def publish(self, req: CacheRequest, key: RadixKey) -> None:
        if self._window:
            self._pools[WINDOW_POOL].free(self._slide(self._lease_of(req), len(key.token_ids)))

    def evict(self, count: int) -> int:
        return 0

    def drop(self, key: RadixKey) -> bool:
        return True

    def would_share(self, key: RadixKey, computing: RadixKey) -> bool:
        return False

    def available_and_evictable_str(self) -> str:
        return "; ".join(map(self._describe, self._pools))

    def _evictable(self) -> int:
        return 0
