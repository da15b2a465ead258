"""The layers that models are built from. Each knows its size at once, and later loads, shards and packs."""

from radixserve.models.layers.parts import Parts, Shard

__all__ = ["Parts", "Shard"]
