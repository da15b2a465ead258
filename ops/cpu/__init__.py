"""The operations on the native core. A row's result never depends on the rest of the batch."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from radixserve.errors import LoadError
from radixserve.ops import host
from radixserve.ops.base import Forward, Logprobs, Ops
from radixserve.ops.batch import Batch, Ints, Sampling
from radixserve.ops.cpu import _core, memory
from radixserve.ops.cpu.packing import Packer
from radixserve.ops.cpu.tape import Recording, Tape
from radixserve.ops.specs import Activation, DeltaHeads, DeltaWeights, Experts, Heads, Norm, Packed, Quantized


def _address(x: Tensor | None, dtype: torch.dtype = torch.float32) -> int:
    if x is None:
        return 0
    if x.dtype != dtype or not x.is_contiguous():
        raise ValueError(f"The kernels need a contiguous tensor of {dtype}.")
    return x.data_ptr()


def _norm(norm: Norm | None) -> tuple[int, float]:
    return (_address(norm.weight), norm.eps) if norm else (0, 0.0)


def _matrix(packed: Packed) -> "_core._Matrix":
    encoding = _core.Encoding[packed.encoding or str(packed.weight.dtype).removeprefix("torch.")]
    activation = _core.Activation[packed.activation if packed.gated else "none"]
    return (
        packed.weight.data_ptr(),
        _address(packed.bias),
        _address(packed.scales),
        packed.inputs,
        packed.outputs,
        encoding,
        activation,
    )


def _heads(h: Heads) -> "_core._Heads":
    return h.queries, h.keys, h.dim, h.window, h.chunked, h.score_scale, h.gated, h.growth, h.growth_period


def _padded_dim(heads: Heads) -> int:
    if heads.dim > _core.MAX_HEAD_DIM:
        raise LoadError(f"Heads of {heads.dim} are wider than the CPU kernels' {_core.MAX_HEAD_DIM}.")
    return heads.dim + -heads.dim % _core.HEAD_ALIGN


def _place(slots: Tensor) -> tuple[Tensor, slice, Tensor]:
    """As in csrc/pool.h."""
    pages = slots.long() // _core.PAGE_SLOTS
    return pages, slice(None), (slots + pages * (pages + 1) // 2) % _core.PAGE_SLOTS


def _as_rows(store: Tensor) -> NDArray[np.uint8]:
    return store.view(torch.uint8).flatten(0, -2).numpy()


def _rows(store: Tensor, slots: Ints) -> NDArray[np.int64]:
    """The row of each state, or of each head of each slot."""
    if store.dim() == 2:
        return slots.astype(np.int64)
    (pages, _, within), heads = _place(torch.from_numpy(slots)), store.shape[1]
    return ((pages[:, None] * heads + torch.arange(heads)) * _core.PAGE_SLOTS + within[:, None]).numpy()


class CpuOps(Ops):
    exact = multiplies_int8 = True

    def __init__(self, dtype: torch.dtype, instruction_set: str, threads: int) -> None:
        supported = _core.instruction_sets()
        if instruction_set == "auto" and supported:
            instruction_set = supported[-1]
        if instruction_set not in supported:
            choices = ", ".join([*supported, "reference"])
            raise LoadError(f"This processor cannot run --kernels {instruction_set}. It runs: {choices}.")
        self.name = f"{instruction_set} kernels on {threads} threads"
        self.device, self.dtype = torch.device("cpu"), dtype
        if dtype == torch.float32:  # Quantized weights would otherwise have their rows rounded to bfloat16.
            instruction_set = instruction_set.replace("_bf16", "_vnni")
        self.numerics = instruction_set
        self._core = _core.Core(instruction_set, threads)
        self._packer = Packer(self._core, dtype)
        self._tape = Tape(self._core)

    @property
    def seconds(self) -> dict[str, float]:
        """Spent so far in each kind of operation."""
        return self._core.seconds

    def free_memory(self) -> int:
        return host.free_memory()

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
            bias = self._packer.bias(bias, gated)
        if isinstance(weight, Quantized):
            strips = self._packer.quantized(weight, gated)
            return Packed(strips, bias, inputs, outputs, gated, activation, weight.encoding)
        return Packed(self._packer.dense(weight, gated), bias, inputs, outputs, gated, activation)

    def pack_int8(
        self,
        weight: Tensor,
        bias: Tensor | None = None,
        *,
        gated: bool = False,
        activation: Activation = "silu",
    ) -> Packed:
        outputs, inputs = weight.shape[-2] // (1 + gated), weight.shape[-1]
        panels, scales = self._packer.int8(weight, gated)
        bias = None if bias is None else self._packer.bias(bias, gated)
        return Packed(panels, bias, inputs, outputs, gated, activation, "int8", scales)

    def slot_bytes(self, heads: Heads) -> int:
        return 2 * heads.keys * _padded_dim(heads) * self.dtype.itemsize

    def allocate_slots(self, heads: Heads, count: int) -> Tensor:
        pages = -(-count // _core.PAGE_SLOTS)
        data = memory.reserve(pages * _core.PAGE_SLOTS * self.slot_bytes(heads))
        return data.view(self.dtype).view(pages, heads.keys, _core.PAGE_SLOTS, -1)

    def copy_slots(self, store: Tensor, source: Tensor, target: Tensor) -> None:
        store[_place(target)] = store[_place(source)]

    def allocate_states(self, heads: DeltaHeads, count: int) -> Tensor:
        data = memory.reserve(count * heads.state_size * torch.float32.itemsize)
        return data.view(torch.float32).view(count, heads.state_size)

    def copy_state(self, stores: Tensor, source: int, target: int) -> None:
        layers, states, size = stores.shape
        first, second = (_address(stores[0, state]) for state in (source, target))
        self._tape.program.copy(first, layers, size, states * size, second)
        self._tape.added()

    # These two use NumPy, since PyTorch would start threads that spin beside ours.
    def read_slots(self, stores: Sequence[Tensor], slots: Ints) -> Tensor:
        rows, layers = _rows(stores[0], slots), list(map(_as_rows, stores))
        data = np.empty((len(slots), len(layers), *rows.shape[1:], layers[0].shape[1]), np.uint8)
        for i, layer in enumerate(layers):
            data[:, i] = layer.take(rows, axis=0)
        return torch.from_numpy(data).flatten(2)

    def write_slots(self, stores: Sequence[Tensor], slots: Ints, data: Tensor) -> None:
        rows = _rows(stores[0], slots)
        layers = data.numpy().reshape(len(slots), len(stores), *rows.shape[1:], -1)
        for i, store in enumerate(stores):
            _as_rows(store)[rows] = layers[:, i]

    def embed(self, table: Packed, batch: Batch, scale: float = 1) -> Tensor:
        token_ids = self._tape.inputs(batch).token_ids
        out = self._tape.output(token_ids, table.inputs)
        self._tape.program.embed(token_ids, _matrix(table), scale, _address(out))
        self._tape.added()
        return out

    def rotary(self, frequencies: Tensor, batch: Batch, scale: float = 1) -> Tensor:
        positions = self._tape.inputs(batch).positions
        out = self._tape.output(positions, 2 * len(frequencies))
        self._tape.program.rotary(positions, _address(frequencies), len(frequencies), scale, _address(out))
        self._tape.added()
        return out

    def linear(
        self, x: Tensor, weight: Packed, *, norm: Norm | None = None, residual: Tensor | None = None
    ) -> Tensor:
        rows = self._tape.rows(x)
        out = self._tape.output(rows, weight.outputs)
        self._tape.program.linear(
            rows, _address(x), _norm(norm), _matrix(weight), _address(residual), _address(out)
        )
        self._tape.added()
        return out

    def add_normed(self, x: Tensor, norm: Norm, residual: Tensor) -> Tensor:
        rows, width = self._tape.rows(x), x.shape[1]
        out = self._tape.output(rows, width)
        self._tape.program.add_normed(
            rows, _address(x), width, _norm(norm), _address(residual), _address(out)
        )
        self._tape.added()
        return out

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
        if not 0 < experts.chosen <= experts.count:
            raise ValueError(f"A token cannot choose {experts.chosen} of {experts.count} experts.")
        rows = self._tape.rows(x)
        out = self._tape.output(rows, experts.down.outputs)
        self._tape.program.experts(
            rows, _address(x), _norm(norm), _address(logits), logits.shape[1], experts.count, experts.chosen,
            _core.Weighting[experts.weighting], _matrix(experts.gate_up), _matrix(experts.down),
            _address(shared), _address(residual), _address(out),
        )  # fmt: skip
        self._tape.added()
        return out

    def delta_net(
        self, qkvz: Tensor, ba: Tensor, heads: DeltaHeads, weights: DeltaWeights, store: Tensor, batch: Batch
    ) -> Tensor:
        if batch.states is None:
            raise ValueError("A delta net needs a batch with a state table.")
        inputs = self._tape.inputs(batch)
        out = self._tape.output(inputs.positions, heads.values * heads.value_dim)
        self._tape.program.delta_net(
            inputs.positions, inputs.sequences, inputs.own_states, inputs.saves, _address(qkvz), _address(ba),
            (heads.keys, heads.values, heads.key_dim, heads.value_dim, heads.taps),
            _address(weights.convolution), _address(weights.rate), _address(weights.bias),
            _norm(weights.norm), _address(store), _address(out),
        )  # fmt: skip
        self._tape.added()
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
        inputs = self._tape.inputs(batch)
        starts, slots, shared = inputs.tables[heads.pool]
        queries = inputs.outputs if outputs_only else inputs.positions
        out = self._tape.output(queries, heads.queries * heads.dim)
        pairs = 0 if rotary is None else rotary.shape[1] // 2
        self._tape.program.attention(
            inputs.positions, inputs.sequences, queries, not outputs_only, starts, slots, shared,
            _address(qkv), _address(rotary), pairs, _norm(query_norm), _norm(key_norm), _heads(heads),
            _address(sinks), store.data_ptr(), store.dtype == torch.bfloat16, _address(out),
        )  # fmt: skip
        self._tape.added()
        return out

    def take_outputs(self, x: Tensor, batch: Batch) -> Tensor:
        outputs = self._tape.inputs(batch).outputs
        out = self._tape.output(outputs, x.shape[1])
        self._tape.program.gather(outputs, _address(x), x.shape[1], _address(out))
        self._tape.added()
        return out

    def sample(self, logits: Tensor, sampling: Sampling) -> Tensor:
        rows, vocab = logits.shape
        out = np.empty(rows, np.int32)
        self._tape.program.sample(
            _address(logits), rows, vocab, sampling.temperature.ctypes.data, sampling.top_k.ctypes.data,
            sampling.top_p.ctypes.data, sampling.min_p.ctypes.data, sampling.draws.ctypes.data,
            out.ctypes.data,
        )  # fmt: skip
        self._tape.added()
        return torch.from_numpy(out)

    def logprobs(self, logits: Tensor, tokens: Tensor, top: int) -> Logprobs:
        rows, vocab = logits.shape
        top_ids = torch.empty(rows, top, dtype=torch.int32)
        out = Logprobs(logits.new_empty(rows), top_ids, logits.new_empty(rows, top))
        self._tape.program.logprobs(
            _address(logits), rows, vocab, _address(tokens, torch.int32), top,
            _address(out.chosen), out.top_ids.data_ptr(), _address(out.top_values),
        )  # fmt: skip
        self._tape.added()
        return out

    def call(self, function: Callable[[Tensor], None], x: Tensor) -> None:
        self._tape.call(function, x)

    def compile(self, forward: Forward, max_tokens: int, max_sequences: int) -> Forward:
        recording = Recording(self._core, max_tokens)
        result: Tensor | None = None

        def replay(batch: Batch) -> Tensor:
            nonlocal result
            if result is None:
                immediate, self._tape = self._tape, recording
                try:
                    result = forward(batch)
                finally:
                    self._tape = immediate
            recording.replay(batch)
            return result[: recording.rows(result).size]

        return replay
