"""Prefix caches: which slots hold which prefix. They need only NumPy, and move no bytes."""

from radixserve.cache.base import BasePrefixCache, Lease, MatchPrefixParams, MatchResult, RadixKey
from radixserve.cache.chunk import ChunkCache
from radixserve.cache.radix import RadixCache

__all__ = [
    "BasePrefixCache",
    "ChunkCache",
    "Lease",
    "MatchPrefixParams",
    "MatchResult",
    "RadixCache",
    "RadixKey",
]
