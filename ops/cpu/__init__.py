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
from radixserve.ops.cpu import _core, arguments, memory
from radixserve.ops.cpu.arguments import address, padded_dim
from radixserve.ops.cpu.bounds import Bounds, RecordedBounds, Slots, States, Vocabulary
from radixserve.ops.cpu.packing import Packer
from radixserve.ops.cpu.tape import Recording, Tape
from radixserve.ops.specs import Activation, DeltaHeads, DeltaWeights, Experts, Heads, Norm, Packed, Quantized


def _capacity(store: Tensor) -> int:
    """Slots come in whole pages."""
    return len(store) * _core.PAGE_SLOTS


def _place(store: Tensor, slots: Tensor) -> tuple[Tensor, slice, Tensor]:
    """As in csrc/pool.h. Indexing alone would count a negative slot from the end."""
    indices = slots.numpy()
    if (outside := indices[(indices < 0) | (indices >= _capacity(store))]).size:
        raise IndexError(f"Slot {outside[0]} is not between 0 and {_capacity(store) - 1}.")
    pages = slots.long() // _core.PAGE_SLOTS
    return pages, slice(None), (slots + pages * (pages + 1) // 2) % _core.PAGE_SLOTS


def _as_rows(store: Tensor) -> NDArray[np.uint8]:
    return store.view(torch.uint8).flatten(0, -2).numpy()


def _rows(store: Tensor, slots: Ints) -> NDArray[np.int64]:
    """The row of each state, or of each head of each slot."""
    if store.dim() == 2:
        _core.check_range("State", np.ascontiguousarray(slots), len(store))
        return slots.astype(np.int64)
    (pages, _, within), heads = _place(store, torch.from_numpy(slots)), store.shape[1]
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
        self._tape, self._bounds = Tape(self._core), Bounds()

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
        return 2 * heads.keys * padded_dim(heads) * self.dtype.itemsize

    def allocate_slots(self, heads: Heads, count: int) -> Tensor:
        pages = -(-count // _core.PAGE_SLOTS)
        data = memory.reserve(pages * _core.PAGE_SLOTS * self.slot_bytes(heads))
        return data.view(self.dtype).view(pages, heads.keys, _core.PAGE_SLOTS, -1)

    def copy_slots(self, store: Tensor, source: Tensor, target: Tensor) -> None:
        store[_place(store, target)] = store[_place(store, source)]

    def allocate_states(self, heads: DeltaHeads, count: int) -> Tensor:
        data = memory.reserve(count * heads.state_size * torch.float32.itemsize)
        return data.view(torch.float32).view(count, heads.state_size)

    def copy_state(self, stores: Tensor, source: int, target: int) -> None:
        layers, states, size = stores.shape
        _core.check_range("State", np.array([source, target], np.int32), states)
        start = address("The stores", stores, layers, states, size)
        first, second = (start + state * size * stores.itemsize for state in (source, target))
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
        if table.encoding or table.gated:
            raise ValueError("An embedding table can be neither quantized nor gated.")
        self._bounds.require(batch, Vocabulary(table.outputs))
        token_ids = self._tape.inputs(batch).token_ids
        out = self._tape.output(token_ids, table.inputs)
        self._tape.program.embed(token_ids, arguments.matrix(self._core, table), scale, out.data_ptr())
        self._tape.added()
        return out

    def rotary(self, frequencies: Tensor, batch: Batch, scale: float = 1) -> Tensor:
        self._bounds.require(batch)
        positions, pairs = self._tape.inputs(batch).positions, len(frequencies)
        out = self._tape.output(positions, 2 * pairs)
        self._tape.program.rotary(
            positions, address("The frequencies", frequencies, pairs), pairs, scale, out.data_ptr()
        )
        self._tape.added()
        return out

    def linear(
        self, x: Tensor, weight: Packed, *, norm: Norm | None = None, residual: Tensor | None = None
    ) -> Tensor:
        rows, matrix = self._tape.rows(x), arguments.matrix(self._core, weight)
        out = self._tape.output(rows, weight.outputs)
        self._tape.program.linear(
            rows, address("x", x, len(out), weight.inputs), arguments.norm(norm, weight.inputs), matrix,
            address("The residual", residual, *out.shape), out.data_ptr(),
        )  # fmt: skip
        self._tape.added()
        return out

    def add_normed(self, x: Tensor, norm: Norm, residual: Tensor) -> Tensor:
        rows, width = self._tape.rows(x), x.shape[-1]
        out = self._tape.output(rows, width)
        self._tape.program.add_normed(
            rows, address("x", x, *out.shape), width, arguments.norm(norm, width),
            address("The residual", residual, *out.shape), out.data_ptr(),
        )  # fmt: skip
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
        count, gate_up, down = experts.count, experts.gate_up, experts.down
        if not 0 < experts.chosen <= count:
            raise ValueError(f"A token cannot choose {experts.chosen} of {count} experts.")
        if (gate_up.inputs, gate_up.outputs) != (down.outputs, down.inputs):
            raise ValueError("An expert's second weight must have the shape of its first, transposed.")
        rows, columns = self._tape.rows(x), count + (logits.shape[-1] > count)
        out = self._tape.output(rows, down.outputs)
        self._tape.program.experts(
            rows, address("x", x, *out.shape), arguments.norm(norm, down.outputs),
            address("The router's logits", logits, len(out), columns), columns, count, experts.chosen,
            _core.Weighting[experts.weighting], arguments.matrix(self._core, gate_up, count),
            arguments.matrix(self._core, down, count), address("The shared result", shared, *out.shape),
            address("The residual", residual, *out.shape), out.data_ptr(),
        )  # fmt: skip
        self._tape.added()
        return out

    def delta_net(
        self, qkvz: Tensor, ba: Tensor, heads: DeltaHeads, weights: DeltaWeights, store: Tensor, batch: Batch
    ) -> Tensor:
        sizes, width = arguments.delta_heads(heads), heads.values * heads.value_dim
        tokens, inputs = self._bounds.require(batch, States(len(store))), self._tape.inputs(batch)
        out = self._tape.output(inputs.positions, width)
        self._tape.program.delta_net(
            inputs.positions, inputs.sequences, inputs.own_states, inputs.saves,
            address("qkvz", qkvz, tokens, heads.channels + width),
            address("ba", ba, tokens, 2 * heads.values), sizes,
            address("The convolution", weights.convolution, heads.taps, heads.channels),
            address("The rates", weights.rate, heads.values), address("A bias", weights.bias, heads.values),
            arguments.norm(weights.norm, heads.value_dim),
            address("The store", store, len(store), heads.state_size), out.data_ptr(),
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
        pairs = 0 if rotary is None else rotary.shape[-1] // 2
        sizes, page = arguments.heads(heads, pairs), (heads.keys, _core.PAGE_SLOTS)
        pool = address("The store", store, len(store), *page, 2 * padded_dim(heads), dtype=self.dtype)
        tokens = self._bounds.require(batch, Slots(heads.pool, _capacity(store), heads.window, heads.chunked))
        inputs = self._tape.inputs(batch)
        starts, slots, shared = inputs.tables[heads.pool]
        queries = inputs.outputs if outputs_only else inputs.positions
        out = self._tape.output(queries, heads.queries * heads.dim)
        self._tape.program.attention(
            inputs.positions, inputs.sequences, queries, not outputs_only, starts, slots, shared,
            address("qkv", qkv, tokens, (heads.queries * (1 + heads.gated) + 2 * heads.keys) * heads.dim),
            address("The angles", rotary, tokens, 2 * pairs), pairs, arguments.norm(query_norm, heads.dim),
            arguments.norm(key_norm, heads.dim), sizes, address("The sinks", sinks, heads.queries), pool,
            self.dtype == torch.bfloat16, out.data_ptr(),
        )  # fmt: skip
        self._tape.added()
        return out

    def take_outputs(self, x: Tensor, batch: Batch) -> Tensor:
        tokens, width = self._bounds.require(batch), x.shape[-1]
        outputs = self._tape.inputs(batch).outputs
        out = self._tape.output(outputs, width)
        self._tape.program.gather(outputs, address("x", x, tokens, width), width, out.data_ptr())
        self._tape.added()
        return out

    def sample(self, logits: Tensor, sampling: Sampling) -> Tensor:
        data, rows, vocab = arguments.logits(logits)
        temperature, top_k, top_p, min_p, draws = arguments.sampling(sampling, rows)
        out = np.empty(rows, np.int32)
        self._tape.program.sample(data, rows, vocab, temperature, top_k, top_p, min_p, draws, out.ctypes.data)
        self._tape.added()
        return torch.from_numpy(out)

    def logprobs(self, logits: Tensor, tokens: Tensor, top: int) -> Logprobs:
        data, rows, vocab = arguments.logits(logits)
        if not 0 <= top <= vocab:
            raise ValueError(f"A vocabulary of {vocab} has no top {top}.")
        top_ids = torch.empty(rows, top, dtype=torch.int32)
        out = Logprobs(logits.new_empty(rows), top_ids, logits.new_empty(rows, top))
        self._tape.program.logprobs(
            data, rows, vocab, address("The tokens", tokens, rows, dtype=torch.int32), top,
            out.chosen.data_ptr(), out.top_ids.data_ptr(), out.top_values.data_ptr(),
        )  # fmt: skip
        self._tape.added()
        return out

    def call(self, function: Callable[[Tensor], None], x: Tensor) -> None:
        self._tape.call(function, x)

    def compile(self, forward: Forward, max_tokens: int, max_sequences: int) -> Forward:
        recorded: tuple[Recording, RecordedBounds, Tensor] | None = None

        def replay(batch: Batch) -> Tensor:
            nonlocal recorded
            recorded = recording, bounds, result = recorded or self._record(forward, batch, max_tokens)
            bounds.check(batch)
            recording.replay(batch)
            return result[: recording.rows(result).size]

        return replay

    def _record(
        self, forward: Forward, batch: Batch, max_tokens: int
    ) -> tuple[Recording, RecordedBounds, Tensor]:
        immediate = self._tape, self._bounds
        self._tape, self._bounds = pair = Recording(self._core, max_tokens), RecordedBounds(max_tokens)
        try:
            return *pair, forward(batch)
        finally:
            self._tape, self._bounds = immediate
