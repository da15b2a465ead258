"""Prefix caches, which know the slots of the KV cache that hold each prefix.

They need only NumPy, and move no bytes. Start at protocol.py for what a cache does, and at coordinator.py
for how one radix tree and a list of pools do it.
"""

from radixserve.cache.base import BasePrefixCache
from radixserve.cache.chunk import ChunkCache
from radixserve.cache.lease import CacheRequest, Lease
from radixserve.cache.protocol import Lookup, MatchPrefixParams, MatchResult
from radixserve.cache.radix import RadixCache
from radixserve.cache.variants import LMCRadixCache, MambaRadixCache, SWARadixCache
from radixserve.orders import Order
from radixserve.prefix import RadixKey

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
