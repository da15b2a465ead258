"""The cache above LMCache."""

from collections.abc import Mapping

from radixserve.cache.radix import RadixCache


class LMCRadixCache(RadixCache):
    """A RadixCache that always has a tier below it. The engine carries out its orders on LMCache."""

    def __init__(self, capacity: int | Mapping[str, int]) -> None:
        super().__init__(capacity)
        self.add_tier()
