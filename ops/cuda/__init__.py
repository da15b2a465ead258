"""The operations on a GPU. They queue work and return at once, and activations are in `dtype`."""

from bisect import bisect_left
from collections.abc import Callable
from importlib.util import find_spec

import torch
from torch import Tensor

from radixserve.errors import LoadError
from radixserve.ops.base import Forward, Ops
from radixserve.ops.batch import Batch, Ints, Sampling
from radixserve.ops.cuda.attention import GRAPH_SLOTS
from radixserve.ops.cuda.device import Gpu, Interpreter
from radixserve.ops.cuda.inputs import EMPTY_BATCH, Backends, Inputs
from radixserve.ops.cuda.kernels import INTERPRETED
from radixserve.ops.cuda.kernels.activation import scale_by_gates
from radixserve.ops.cuda.kernels.delta_chunks import advance_runs
from radixserve.ops.cuda.kernels.delta_step import advance_singles
from radixserve.ops.cuda.kernels.edit import edit
from radixserve.ops.cuda.kernels.embed import embed
from radixserve.ops.cuda.kernels.experts import mix_experts
from radixserve.ops.cuda.kernels.linear import matmul, matvec
from radixserve.ops.cuda.kernels.norm import normed
from radixserve.ops.cuda.kernels.product import product
from radixserve.ops.cuda.kernels.quantized import rearrange
from radixserve.ops.cuda.kernels.rotate import rotate_and_store
from radixserve.ops.cuda.kernels.sample import sample
from radixserve.ops.logits_processing import LogitsProcessorBatch
from radixserve.ops.specs import Activation, DeltaHeads, DeltaWeights, Experts, Heads, Norm, Packed, Quantized

# Sequences. A decoding step is padded to the next, and a larger one runs without a graph.
GRAPH_SIZES = [1, 2, 4, *range(8, 64, 8), *range(64, 256, 16), *range(256, 513, 32)]
# For logits, graphs, attention's buffers and the libraries' own.
SPARE_BYTES = 2 << 30


class CudaOps(Ops):
    asynchronous = True
    prefill_tokens = 4096  # Products reach their peak at about half of this.
    transfer_bytes = 256 << 20
    logit_rows = 512

    def __init__(self, dtype: torch.dtype, attention_backend: str, graphs: bool) -> None:
        installed = find_spec("flashinfer") is not None
        if attention_backend == "auto":
            attention_backend = "flashinfer" if installed and not INTERPRETED else "triton"
        if attention_backend == "flashinfer" and not installed:
            raise LoadError(
                "FlashInfer is not installed. Install the cuda extra, or use --attention-backend triton."
            )
        self._gpu = Interpreter() if INTERPRETED else Gpu()
        self.name = self.numerics = f"{attention_backend} attention on {self._gpu.name}"
        self.device, self.dtype = self._gpu.device, dtype
        self._graphs = graphs
        self._backends = Backends(self._gpu, attention_backend == "flashinfer", dtype)
        self._bound = self._ungraphed = Inputs(self._gpu, self._backends)
        self._sampled = torch.zeros(1, dtype=torch.int32, device=self.device)

    def _inputs(self, batch: Batch) -> Inputs:
        if batch is not self._bound.batch:
            self._bound = self._ungraphed
            self._bound.bind(batch)
        return self._bound

    def free_memory(self) -> int:
        return self._gpu.free_memory()

    def pool_bytes(self, free: int, activations: int) -> int:
        # PyTorch's allocator holds on to blocks that steps of other sizes left.
        return max(free - 2 * activations * self.dtype.itemsize - SPARE_BYTES, free // 2)

    def pack(
        self,
        weight: Tensor | Quantized,
        bias: Tensor | None = None,
        *,
        gated: bool = False,
        activation: Activation = "silu",
    ) -> Packed:
        outputs, inputs = weight.shape[-2] // (1 + gated), weight.shape[-1]
        if bias is not None:
            bias = bias.to(self.device).to(self.dtype).contiguous()
        if isinstance(weight, Quantized):
            data, scales = rearrange(weight, self.device)
            return Packed(data, bias, inputs, outputs, gated, activation, weight.encoding, scales)
        weight = weight.to(self.device).to(self.dtype).contiguous()
        return Packed(weight, bias, inputs, outputs, gated, activation)

    def embed(self, table: Packed, batch: Batch, scale: float = 1) -> Tensor:
        return embed(table.weight, self._inputs(batch).token_ids, self._sampled, scale)

    def rotary(self, frequencies: Tensor, batch: Batch, scale: float = 1) -> Tensor:
        angles = self._inputs(batch).positions[:, None] * frequencies
        table = torch.cat([angles.cos(), angles.sin()], dim=-1)
        return table if scale == 1 else table * scale

    def linear(
        self, x: Tensor, weight: Packed, *, norm: Norm | None = None, residual: Tensor | None = None
    ) -> Tensor:
        if weight.encoding:
            return product(normed(x, norm), weight, residual)
        return (matvec if len(x) == 1 else matmul)(x, weight, norm, residual)

    def add_normed(self, x: Tensor, norm: Norm, residual: Tensor) -> Tensor:
        return normed(x, norm, residual)

    def experts(
        self,
        x: Tensor,
        logits: Tensor,
        experts: Experts,
        *,
        norm: Norm | None = None,
        shared: Tensor | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        return mix_experts(normed(x, norm), logits, experts, shared, residual)

    def delta_net(
        self, qkvz: Tensor, ba: Tensor, heads: DeltaHeads, weights: DeltaWeights, store: Tensor, batch: Batch
    ) -> Tensor:
        inputs, out = self._inputs(batch), qkvz.new_empty(len(qkvz), heads.values * heads.value_dim)
        plan, layer = inputs.states(), (qkvz, ba, heads, weights, store, inputs.positions)
        if len(plan.singles):
            advance_singles(*layer, plan.singles, out)
        # The rehearsal of the largest step has no runs, but a launch of no programs compiles too.
        if len(plan.runs) or (batch is EMPTY_BATCH and inputs is self._ungraphed):
            advance_runs(*layer, plan, out)
        return out

    def attention(
        self,
        qkv: Tensor,
        rotary: Tensor | None,
        heads: Heads,
        store: Tensor,
        batch: Batch,
        *,
        query_norm: Norm | None = None,
        key_norm: Norm | None = None,
        sinks: Tensor | None = None,
        outputs_only: bool = False,
    ) -> Tensor:
        inputs = self._inputs(batch)
        attention = inputs.attention(heads, sinks is not None)
        queries = rotate_and_store(
            qkv, rotary, heads, store, inputs.positions, attention.written, query_norm, key_norm
        )
        out = attention.run(queries, inputs.positions, store, sinks)
        if heads.gated:
            scale_by_gates(out, qkv[:, -out.shape[1] :])
        return self.take_outputs(out, batch) if outputs_only else out

    def take_outputs(self, x: Tensor, batch: Batch) -> Tensor:
        return x.index_select(0, self._inputs(batch).outputs)

    def process_logits(self, logits: Tensor, edits: LogitsProcessorBatch) -> Tensor:
        e = edits
        return edit(logits, *self._gpu.upload([e.rows, e.masks, e.changes.view("int32"), e.starts]))

    def sample(self, logits: Tensor, sampling: Sampling) -> Tensor:
        s = sampling
        return sample(logits, self._gpu.upload([s.temperature, s.top_k, s.top_p, s.min_p, s.draws]))

    def upload(self, array: Ints) -> Tensor:
        return self._gpu.upload([array])[0]

    def download(self, x: Tensor) -> Tensor:
        return x.to("cpu", non_blocking=True)

    def stage(self, data: Tensor) -> Tensor:
        staged = self._gpu.staging(len(data) // 4).view(torch.uint8)
        staged.numpy()[:] = data.numpy()
        return staged

    def fence(self) -> Callable[[], None]:
        return self._gpu.fence()

    def fill_in(self, batch: Batch, sampled: Tensor) -> Batch:
        self._sampled[: len(sampled)] = sampled
        return batch

    def compile(self, forward: Forward, max_tokens: int, max_sequences: int) -> Forward:
        self._sampled = self._sampled.new_zeros(max_tokens)
        sizes = GRAPH_SIZES[: bisect_left(GRAPH_SIZES, max_sequences) + 1] if self._graphs else []
        self._backends.largest_graph = max(sizes, default=0)

        def rehearse() -> Tensor:
            return forward(self._bound.batch)

        # The largest step comes first: it compiles the kernels, and finds a lack of memory now.
        self._bound = self._ungraphed
        self._bound.bind(EMPTY_BATCH, max_tokens)
        rehearse()
        graphs = {}
        for size in reversed(sizes):  # The smaller ones then fit in the memory of the first.
            self._bound = Inputs(self._gpu, self._backends, size)
            self._bound.bind(EMPTY_BATCH, size)
            rehearse()
            graphs[size] = self._bound, self._gpu.capture(rehearse)

        def run(batch: Batch) -> Tensor:
            tokens = len(batch.token_ids)
            index = bisect_left(sizes, tokens)
            decoding = batch.sequences[-1] + 1 == tokens
            if not decoding or index == len(sizes) or batch.positions.sum() + sizes[index] > GRAPH_SLOTS:
                return forward(batch)
            self._bound, replay = graphs[sizes[index]]
            self._bound.bind(batch, sizes[index])
            return replay()[: len(batch.outputs)]

        return run
