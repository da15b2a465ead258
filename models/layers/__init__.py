"""The layers that models are built from.

A layer is made in two steps. Its constructor works out its shard and its size, and allocates nothing, so
that a model too large for the device is refused at once. Its `load` then reads and packs the weights.
"""
