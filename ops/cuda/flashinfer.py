"""FlashInfer's paged attention, over the keys that each sequence shares with no other."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from radixserve.errors import load_errors
from radixserve.ops.cuda.device import Gpu
from radixserve.ops.cuda.plan import Spans
from radixserve.ops.specs import AttentionSpec

# FlashInfer's tiles hold 16 query heads when decoding, and at most 128 otherwise. It splits the keys until
# each multiprocessor has two tiles.
DECODE_TILE, LARGEST_TILE, RESIDENT_TILES = 16, 128, 2


def supports(spec: AttentionSpec, dtype: torch.dtype) -> bool:
    """Whether FlashInfer runs this layer.

    It has no float32, and few head sizes. A window would be one more module to compile at start-up.
    """
    group = spec.num_heads // spec.num_kv_heads
    return (
        dtype == torch.bfloat16
        and spec.head_dim in (64, 128, 256)
        and group <= DECODE_TILE
        and not spec.window
    )


def allocate_workspace(gpu: Gpu, spec: AttentionSpec, largest_graph: int) -> Tensor:
    """Memory for FlashInfer's split results. A CUDA graph reserves up to two tiles for each sequence."""
    rows = max(
        RESIDENT_TILES * gpu.multiprocessors // spec.num_kv_heads * LARGEST_TILE,
        2 * largest_graph * DECODE_TILE,
    )
    return torch.zeros(4 * rows * spec.num_heads * (spec.head_dim + 1), dtype=torch.uint8, device=gpu.device)


class FlashInfer:
    """One FlashInfer wrapper. With a `size`, it serves the CUDA graph of that many decoding sequences.

    The prefill wrapper is used for decoding too: it runs the same tensor-core kernel as the decode wrapper,
    and takes any number of query heads for a KV head. The page size is one slot.
    """

    def __init__(self, gpu: Gpu, spec: AttentionSpec, workspace: Tensor, size: int) -> None:
        self._gpu, self._spec, self._workspace, self._size = gpu, spec, workspace, size
        self._wrapper: Any = None
        self._wait_for_plan: Callable[[], None] = lambda: None

    def plan(self, spans: Spans, slots: Tensor) -> None:
        """Plan a step with one span for each sequence. In a CUDA graph, `slots` keeps its address."""
        if self._wrapper is not None:
            return self._plan(spans, slots)
        with load_errors("FlashInfer did not start. It needs nvcc; --attention-backend triton does not"):
            self._wrapper = self._new_wrapper(slots)
            self._plan(spans, slots)  # The first plan compiles FlashInfer's kernel.

    def run(self, queries: Tensor, kv_cache: Tensor, results: Tensor, lse: Tensor) -> None:
        self._wrapper.run(queries, kv_cache.unsqueeze(2), out=results, lse=lse, return_lse=True)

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
        spec, count, lengths = self._spec, len(spans.queries), spans.high - spans.low
        # FlashInfer reads these arrays on the host. Tensors on the GPU would make it wait for the last step.
        host = self._gpu.staging(4 * (count + 1)).view(4, count + 1)
        host.numpy()[:, 0] = 0
        host.numpy()[:, 1:] = np.cumsum(spans.queries), np.cumsum(lengths), np.ones_like(lengths), lengths
        # FlashInfer writes every plan to the same pinned memory, so the last plan's upload must have ended.
        self._wait_for_plan()
        self._wrapper.plan(
            host[0],
            host[1],
            slots[: int(lengths.sum())],
            host[2, 1:],
            spec.num_heads,
            spec.num_kv_heads,
            spec.head_dim,
            page_size=1,
            causal=True,
            sm_scale=spec.score_scale,
            q_data_type=torch.bfloat16,
            seq_lens=host[3, 1:],
            max_token_per_sequence=int(spans.queries.max()),
        )
        self._wait_for_plan = self._gpu.fence()
