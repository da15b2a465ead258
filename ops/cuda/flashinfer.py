"""FlashInfer's paged attention, over the keys that each sequence shares with no other."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from radixserve.errors import load_errors
from radixserve.ops.cuda.device import Gpu
from radixserve.ops.cuda.plan import Spans
from radixserve.ops.specs import Heads

# Its tiles hold 16 query heads when decoding, and at most 128. It splits keys for two tiles a multiprocessor.
DECODE_TILE, LARGEST_TILE, RESIDENT_TILES = 16, 128, 2


def supports(heads: Heads, dtype: torch.dtype) -> bool:
    """It has no float32 and few head sizes. A window would be one more module to compile at start."""
    group = heads.queries // heads.keys
    return (
        dtype == torch.bfloat16 and heads.dim in (64, 128, 256) and group <= DECODE_TILE and not heads.window
    )


def allocate_workspace(gpu: Gpu, heads: Heads, largest_graph: int) -> Tensor:
    """Room for its split results. In a graph it reserves up to two tiles a sequence."""
    rows = max(
        RESIDENT_TILES * gpu.multiprocessors // heads.keys * LARGEST_TILE, 2 * largest_graph * DECODE_TILE
    )
    return torch.zeros(4 * rows * heads.queries * (heads.dim + 1), dtype=torch.uint8, device=gpu.device)


class FlashInfer:
    """One wrapper. With a `size`, it serves a graph of that many decoding sequences.

    The prefill wrapper decodes too: it runs the same tensor-core kernel as the decode wrapper, for
    any number of query heads to a key head. A page is one slot.
    """

    def __init__(self, gpu: Gpu, heads: Heads, workspace: Tensor, size: int) -> None:
        self._gpu, self._heads, self._workspace, self._size = gpu, heads, workspace, size
        self._wrapper: Any = None
        self._wait_for_plan: Callable[[], None] = lambda: None

    def plan(self, spans: Spans, slots: Tensor) -> None:
        """`spans` has one for each sequence. In a graph, `slots` always has the same address."""
        if self._wrapper is not None:
            return self._plan(spans, slots)
        with load_errors("FlashInfer did not start. It needs nvcc; --attention-backend triton does not"):
            self._wrapper = self._new_wrapper(slots)
            self._plan(spans, slots)  # The first one compiles.

    def run(self, queries: Tensor, store: Tensor, results: Tensor, totals: Tensor) -> None:
        self._wrapper.run(queries, store.unsqueeze(2), out=results, lse=totals, return_lse=True)

    def _new_wrapper(self, slots: Tensor) -> Any:
        from flashinfer import BatchPrefillWithPagedKVCacheWrapper

        size = self._size
        lengths = {
            "qo_indptr_buf": size + 1,
            "paged_kv_indptr_buf": size + 1,
            "paged_kv_last_page_len_buf": size,
        }
        buffers = {name: slots.new_zeros(length) for name, length in lengths.items()}
        fixed = {"use_cuda_graph": True, "paged_kv_indices_buf": slots, **buffers} if size else {}
        return BatchPrefillWithPagedKVCacheWrapper(self._workspace, "NHD", backend="fa2", **fixed)

    def _plan(self, spans: Spans, slots: Tensor) -> None:
        heads, count, lengths = self._heads, len(spans.queries), spans.high - spans.low
        # It reads these on the host. Given tensors on the GPU, it would wait for the step before.
        host = self._gpu.staging(4 * (count + 1)).view(4, count + 1)
        host.numpy()[:, 0] = 0
        host.numpy()[:, 1:] = np.cumsum(spans.queries), np.cumsum(lengths), np.ones_like(lengths), lengths
        # It writes each plan to the same pinned memory, from which the last may not have been copied yet.
        self._wait_for_plan()
        self._wrapper.plan(
            host[0],
            host[1],
            slots[: int(lengths.sum())],
            host[2, 1:],
            heads.queries,
            heads.keys,
            heads.dim,
            page_size=1,
            causal=True,
            sm_scale=heads.score_scale,
            q_data_type=torch.bfloat16,
            seq_lens=host[3, 1:],
            max_token_per_sequence=int(spans.queries.max()),
        )
        self._wait_for_plan = self._gpu.fence()
