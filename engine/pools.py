"""The memory behind the cache's slot numbers."""

import torch
from torch import Tensor

from radixserve.engine.options import EngineOptions
from radixserve.errors import LoadError
from radixserve.models.layers import Parts
from radixserve.ops.batch import Ints

MIN_SLOTS = 256
MIN_STATES = 2  # a cached one, and the copy that a request works on
# Pools are sized for cached conversations of this many tokens. Each has two places to resume at that
# are a window apart, or four states: its system prompt, its last message, its prompt and its answer.
TYPICAL_TOKENS, TYPICAL_WINDOWS, TYPICAL_STATES = 4096, 2, 4
# A short window would leave no room for the older entries that let a request branch anywhere.
MIN_WINDOW_RATIO = 0.25
# With few slots, states beyond one for this many would find no prefix to belong to.
SLOTS_A_STATE = 16


def pool_sizes(parts: Parts, options: EngineOptions, activations: int, prefill_tokens: int) -> dict[str, int]:
    """How large each pool is. Call it before loading, so that a misfit is told at once."""
    free, weights = parts.ops.free_memory(), sum(layer.size for layer in parts.loadable)
    if parts.ops.device.type == "cpu":
        free //= options.local_ranks
    fraction = options.mem_fraction_static
    room = int(free * fraction) - weights if fraction else parts.ops.pool_bytes(free - weights, activations)
    sizes = _divide(room, parts, options, prefill_tokens)
    if sizes["full"] < MIN_SLOTS:
        share = f", of which --mem-fraction-static allows {fraction:.0%}" if fraction else ""
        states = ", or lower --max-mamba-cache-size" * (
            "recurrent" in sizes and bool(options.max_mamba_cache_size)
        )
        devices = "more GPUs with --tp-size, " if parts.ops.device.type == "cuda" else ""
        where = "each rank's share of memory: in each," if options.tp_size > 1 else "memory:"
        raise LoadError(
            f"The model does not fit in {where} its weights take {weights / 1e9:.1f} GB, its cache needs "
            f"more, and {free / 1e9:.1f} GB is free{share}. Use {devices}a smaller model or --dtype, or "
            f"raise --mem-fraction-static{states}."
        )
    return _divide(room, parts, options, prefill_tokens, options.max_total_tokens)


def _divide(
    room: int, parts: Parts, options: EngineOptions, prefill_tokens: int, cap: int | None = None
) -> dict[str, int]:
    full_bytes, window_bytes = (
        sum(parts.ops.slot_bytes(layer.heads) for layer in parts.attention if layer.heads.pool == pool)
        for pool in ("full", "window")
    )
    state_bytes = sum(4 * layer.heads.state_size for layer in parts.recurrent)
    window = max((layer.heads.window for layer in parts.attention), default=0)
    ratio = options.swa_full_tokens_ratio or min(
        max(TYPICAL_WINDOWS * window / TYPICAL_TOKENS, MIN_WINDOW_RATIO), 1
    )
    full_bytes = max(full_bytes, 4)  # Its numbers are needed even where no layer follows them.
    token_bytes = full_bytes + ratio * window_bytes

    states = 0
    if state_bytes:
        conversations = room / (TYPICAL_TOKENS * token_bytes + TYPICAL_STATES * state_bytes)
        useful = max(cap or conversations * TYPICAL_TOKENS, MIN_SLOTS) / SLOTS_A_STATE
        states = max(
            options.max_mamba_cache_size or int(min(TYPICAL_STATES * conversations, useful)), MIN_STATES
        )
        room -= states * state_bytes

    # A lone request must always fit: up to two windows as it decodes, and two steps in flight.
    least = 2 * (window + prefill_tokens)
    beside_least = max((room - least * window_bytes) // full_bytes, room // (full_bytes + window_bytes))
    full = min(int(room / token_bytes), beside_least, cap or 2**31 - 1)
    others = {"window": window and min(max(int(ratio * full), least), full), "recurrent": states}
    return {"full": full} | {pool: size for pool, size in others.items() if size}


class Pools:
    """A pool is one numbering of slots or states. Each layer of its group has a store that follows it."""

    def __init__(self, parts: Parts, sizes: dict[str, int]) -> None:
        self.sizes = sizes
        self.widths = dict.fromkeys(sizes, 0)  # bytes of a slot or a state, in all layers
        self._ops, self._stores = parts.ops, {pool: list[Tensor]() for pool in sizes}
        for layer in parts.attention:
            layer.store = self._ops.allocate_slots(layer.heads, sizes[layer.heads.pool])
            self._stores[layer.heads.pool].append(layer.store)
            self.widths[layer.heads.pool] += self._ops.slot_bytes(layer.heads)
        if rules := parts.recurrent:
            # One tensor for all layers, so that a state is copied in one operation.
            states = self._ops.allocate_states(rules[0].heads, len(rules) * sizes["recurrent"])
            self._states = states.view(len(rules), sizes["recurrent"], -1)
            for rule, store in zip(rules, self._states, strict=True):
                rule.store = store
            self._stores["recurrent"], self.widths["recurrent"] = (
                list(self._states),
                self._states[:, 0].nbytes,
            )

    def read(self, pool: str, slots: Ints) -> Tensor:
        stores = self._stores[pool]
        return self._ops.read_slots(stores, slots) if stores else torch.empty(0, dtype=torch.uint8)

    def write(self, pool: str, slots: Ints, data: Tensor) -> None:
        if stores := self._stores[pool]:
            self._ops.write_slots(stores, slots, data)

    def copy_states(self, sources: Ints, targets: Ints) -> None:
        for source, target in zip(sources.tolist(), targets.tolist(), strict=True):
            self._ops.copy_state(self._states, source, target)
