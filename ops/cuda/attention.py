"""A step's attention for one shape of layer: planned once, and run by each such layer."""

import numpy as np
import torch
from torch import Tensor

from radixserve.ops.batch import Batch, SlotTable
from radixserve.ops.cuda.device import Gpu
from radixserve.ops.cuda.flashinfer import FlashInfer
from radixserve.ops.cuda.kernels.attention import attend, merge, tile_rows
from radixserve.ops.cuda.plan import LEVELS, cut_tiles, list_merges, oldest_keys, plan_attention
from radixserve.ops.specs import Heads

# Two programs fit a multiprocessor, and a second round of them evens out their lengths.
PROGRAMS_PER_MULTIPROCESSOR = 4
MAX_GRID = 65_535
# Slots that a graph's step may read. A larger step takes so long that launching it costs nothing.
GRAPH_SLOTS = 2**23
# What a graph's plan takes in all: the slots, and far more than its tiles need.
GRAPH_WORDS = GRAPH_SLOTS + 2**18


class Attention:
    """Our kernel takes the prefixes that groups share, and each sequence's own keys unless `flashinfer` does.

    With a `size`, it serves a graph of that many decoding sequences, and keeps each plan in `memory`.
    """

    def __init__(
        self, gpu: Gpu, heads: Heads, flashinfer: FlashInfer | None, size: int, memory: Tensor | None
    ) -> None:
        self._gpu, self._heads, self._flashinfer, self._size, self._memory = (
            gpu,
            heads,
            flashinfer,
            size,
            memory,
        )
        self._height = tile_rows(heads) // (heads.queries // heads.keys)
        self._splits = -(-PROGRAMS_PER_MULTIPROCESSOR * gpu.multiprocessors // heads.keys)

    def bind(self, batch: Batch, table: SlotTable, padding: int) -> None:
        """The last `padding` tokens write no slot."""
        oldest, size = oldest_keys(batch.positions, self._heads), self._size
        plan = plan_attention(batch, table, oldest, padding)
        sequences = len(table.starts)
        ours = plan.spans.take(slice(sequences if self._flashinfer else 0, None))
        tiles, tokens = cut_tiles(ours, plan.tokens, batch.positions, oldest, self._height, self._splits)
        merges, sources = list_merges(tokens, len(batch.positions))
        written = table.slots[table.starts[batch.sequences] + batch.positions]
        written[len(written) - padding :] = -1

        arrays = [written, tokens, tiles, np.array([len(tiles)]), merges, sources, plan.slots]
        rooms = []
        self._programs = min(len(tiles), MAX_GRID)
        if size:
            results, most_tiles = ((1 + LEVELS) * size + self._splits * each for each in (self._height, 1))
            rooms = [size, results, 5 * most_tiles, 1, 3 * size, results, GRAPH_SLOTS]
            # A lone sequence shares nothing, which leaves our kernel no work beside FlashInfer.
            self._programs = self._splits + size if not self._flashinfer else self._splits * (size > 1)
        uploaded = self._gpu.upload(arrays, rooms, self._memory)
        self.written, self._tokens, self._tiles, self._count, self._merges, self._sources, self._slots = (
            uploaded
        )
        if self._flashinfer:
            self._flashinfer.plan(plan.spans.take(slice(sequences)), self._slots)

    def run(self, queries: Tensor, positions: Tensor, store: Tensor, sinks: Tensor | None) -> Tensor:
        count = len(queries)
        results = queries.new_empty(len(self._tokens), *queries.shape[1:])
        totals = queries.new_empty(results.shape[:2], dtype=torch.float32)
        if self._flashinfer:
            self._flashinfer.run(queries, store, results[:count], totals[:count])
        if self._programs:
            plan = [positions, self._slots, self._tokens, self._tiles, self._count]
            attend(
                queries,
                self._heads,
                store,
                sinks,
                plan,
                self._programs,
                self._gpu.shared_bytes,
                results,
                totals,
            )
            merge(self._merges.view(-1, 3), self._sources, results, totals)
        return results[:count].flatten(1)
