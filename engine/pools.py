"""The memory behind the cache's slot numbers."""

from radixserve.engine.options import EngineOptions
from radixserve.engine.step import Order
from radixserve.errors import LoadError
from radixserve.models.layers import Parts

MIN_SLOTS = 256


def pool_sizes(parts: Parts, options: EngineOptions, activations: int) -> dict[str, int]:
    """How many slots each pool gets. Call it before loading, so that a misfit is told at once."""
    free, weights = parts.ops.free_memory(), sum(layer.size for layer in parts.loadable)
    token = sum(parts.ops.slot_bytes(layer.heads) for layer in parts.attention)
    fraction = options.mem_fraction_static
    room = int(free * fraction) - weights if fraction else parts.ops.pool_bytes(free - weights, activations)
    slots = room // token
    if slots < MIN_SLOTS:
        share = f", of which --mem-fraction-static allows {fraction:.0%}" if fraction else ""
        raise LoadError(
            f"The model does not fit in memory: its weights take {weights / 1e9:.1f} GB, its cache needs "
            f"more, and {free / 1e9:.1f} GB is free{share}. Use a smaller model or --dtype, or raise "
            "--mem-fraction-static."
        )
    return {layer.heads.pool: min(slots, options.max_total_tokens or slots) for layer in parts.attention}


class Pools:
    """A pool is one numbering of slots. Each layer of its group has a store that follows it."""

    def __init__(self, parts: Parts, sizes: dict[str, int]) -> None:
        self.sizes = sizes
        self._ops, self._layers = parts.ops, parts.attention
        for layer in self._layers:
            layer.store = self._ops.allocate_slots(layer.heads, sizes[layer.heads.pool])

    def carry_out(self, order: Order) -> None:
        source, target = self._ops.upload(order.source), self._ops.upload(order.target)
        for layer in self._layers:
            if layer.heads.pool == order.pool:
                self._ops.copy_slots(layer.store, source, target)
