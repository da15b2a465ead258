"""RadixCache under SGLang's names, each for one choice of pools."""

from collections.abc import Mapping

from radixserve.cache.radix import RadixCache
from radixserve.pools import FULL_POOL, STATE_POOL, WINDOW_POOL


class SWARadixCache(RadixCache):
    """The cache for models with sliding-window or chunked-local attention beside full attention."""

    POOLS = (FULL_POOL, WINDOW_POOL)

    def __init__(self, capacity: Mapping[str, int], window: int, chunked: bool = False) -> None:
        super().__init__(capacity, window, chunked)


class MambaRadixCache(RadixCache):
    """The cache for models with recurrent layers beside full attention."""

    POOLS = (FULL_POOL, STATE_POOL)

    def __init__(self, capacity: Mapping[str, int]) -> None:
        super().__init__(capacity)


class LMCRadixCache(RadixCache):
    """A RadixCache that always has a tier below it. The engine carries out its orders on LMCache."""

    POOLS = (FULL_POOL,)

    def __init__(self, capacity: int | Mapping[str, int]) -> None:
        super().__init__(capacity)
        self.add_tier()
