"""Prefix caches: which slots hold which prefix. They need only NumPy, and move no bytes."""

from radixserve.cache.base import (
    BasePrefixCache,
    CacheRequest,
    Lookup,
    MatchPrefixParams,
    MatchResult,
    Order,
    RadixKey,
)
from radixserve.cache.chunk import ChunkCache
from radixserve.cache.lease import Lease
from radixserve.cache.lmc import LMCRadixCache
from radixserve.cache.mamba import MambaRadixCache
from radixserve.cache.radix import RadixCache
from radixserve.cache.swa import SWARadixCache

__all__ = [
    "BasePrefixCache",
    "CacheRequest",
    "ChunkCache",
    "LMCRadixCache",
    "Lease",
    "Lookup",
    "MambaRadixCache",
    "MatchPrefixParams",
    "MatchResult",
    "Order",
    "RadixCache",
    "RadixKey",
    "SWARadixCache",
]
