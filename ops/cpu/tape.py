"""Where native operations go: into a recording that is replayed each step, or straight to the cores."""

import ctypes
from collections import defaultdict
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from radixserve.ops.batch import Batch, Ints
from radixserve.ops.cpu import _core
from radixserve.ops.cpu.memory import Buffers


class Inputs:
    """The batch as native operations see it. They hold these inputs, and each step rebinds them."""

    def __init__(self) -> None:
        self.token_ids, self.positions, self.sequences, self.outputs = (_core.Input() for _ in range(4))
        self.own_states, self.saves = _core.Input(), _core.Input()
        self.tables: defaultdict[str, list[_core.Input]] = defaultdict(
            lambda: [_core.Input(), _core.Input(), _core.Input()]
        )
        self._bound: list[Ints] = []

    def bind(self, batch: Batch) -> None:
        inputs = [self.token_ids, self.positions, self.sequences, self.outputs]
        arrays = [batch.token_ids, batch.positions, batch.sequences, batch.outputs]
        for pool, table in batch.tables.items():
            inputs += self.tables[pool]
            arrays += [table.starts, table.slots, table.shared]
        if batch.states:
            inputs += [self.own_states, self.saves]
            arrays += [batch.states.own, batch.states.saves]
        self._bound = [np.ascontiguousarray(array, np.int32) for array in arrays]
        for native, array in zip(inputs, self._bound, strict=True):
            native.bind(array.ctypes.data, len(array))


class Tape:
    """Runs each operation as it is added."""

    def __init__(self, core: _core.Core) -> None:
        self.program = _core.Program(core)
        self._core = core
        self._inputs = Inputs()
        self._buffers = Buffers()
        self._rows = _core.Input()

    def inputs(self, batch: Batch) -> Inputs:
        self._inputs.bind(batch)
        return self._inputs

    def rows(self, x: Tensor) -> _core.Input:
        """An input whose size is the number of x's rows in use."""
        self._rows.bind(0, len(x))
        return self._rows

    def output(self, rows: _core.Input, width: int) -> Tensor:
        return self._buffers.take(rows.size, width)

    def added(self) -> None:
        program, self.program = self.program, _core.Program(self._core)
        program.run()

    def call(self, function: Callable[[Tensor], None], x: Tensor) -> None:
        function(x)


class Recording(Tape):
    """Keeps operations for replay. Its tensors have room for any step, and inputs give the rows in use.

    A call to Python ends one native segment and starts the next.
    """

    def __init__(self, core: _core.Core, max_tokens: int) -> None:
        super().__init__(core)
        self._max_tokens = max_tokens
        self._segments: list[Callable[[], None]] = [self.program.run]
        self._rows_at: dict[int, _core.Input] = {}

    def inputs(self, batch: Batch) -> Inputs:
        return self._inputs

    def rows(self, x: Tensor) -> _core.Input:
        return self._rows_at[x.data_ptr()]

    def output(self, rows: _core.Input, width: int) -> Tensor:
        out = self._buffers.take(self._max_tokens, width)
        self._rows_at[out.data_ptr()] = rows
        return out

    def added(self) -> None:
        pass

    def call(self, function: Callable[[Tensor], None], x: Tensor) -> None:
        # Like a native operation, it keeps only the address, so that later layers use the buffer again.
        memory = (ctypes.c_float * x.numel()).from_address(x.data_ptr())
        rows, same = self.rows(x), torch.frombuffer(memory, dtype=x.dtype).view(x.shape)
        self.program = _core.Program(self._core)
        self._segments += [lambda: function(same[: rows.size]), self.program.run]

    def replay(self, batch: Batch) -> None:
        if len(batch.token_ids) > self._max_tokens:
            raise ValueError(f"{len(batch.token_ids)} tokens in a step recorded for {self._max_tokens}.")
        self._inputs.bind(batch)
        for segment in self._segments:
            segment()
