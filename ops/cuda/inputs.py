"""A step's batch, on the GPU."""

from collections import defaultdict

import numpy as np
import torch
from torch import Tensor

from radixserve.ops.batch import Batch, Ints, SlotTable, StateTable
from radixserve.ops.cuda import flashinfer
from radixserve.ops.cuda.attention import GRAPH_WORDS, Attention
from radixserve.ops.cuda.device import Gpu
from radixserve.ops.cuda.states import StatePlan, plan_states
from radixserve.ops.specs import Heads

_NONE: Ints = np.empty(0, np.int32)
EMPTY_BATCH = Batch(_NONE, _NONE, _NONE, _NONE, {})
_EMPTY_TABLE = SlotTable(np.zeros(1, np.int32), _NONE, _NONE)


def _padded(array: Ints, count: int, value: int = 0) -> Ints:
    return np.concatenate([array, np.full(count, value, np.int32)])


class Backends:
    """Makes each Attention. Steps run one at a time, so all share their large buffers."""

    def __init__(self, gpu: Gpu, use_flashinfer: bool, dtype: torch.dtype) -> None:
        self.largest_graph = 0
        self._gpu, self._use_flashinfer, self._dtype = gpu, use_flashinfer, dtype
        self._workspaces: dict[Heads, Tensor] = {}
        self._plans: defaultdict[tuple[Heads, bool], Tensor] = defaultdict(
            lambda: torch.empty(GRAPH_WORDS, dtype=torch.int32, device=gpu.device)
        )

    def make(self, heads: Heads, sinks: bool, size: int) -> Attention:
        theirs = None
        # FlashInfer would ignore sinks without a word.
        if self._use_flashinfer and flashinfer.supports(heads, self._dtype) and not sinks:
            if heads not in self._workspaces:
                self._workspaces[heads] = flashinfer.allocate_workspace(self._gpu, heads, self.largest_graph)
            theirs = flashinfer.FlashInfer(self._gpu, heads, self._workspaces[heads], size)
        return Attention(self._gpu, heads, theirs, size, self._plans[heads, sinks] if size else None)


class Inputs:
    """With a `size`, they are a graph's: padded to that many sequences, and always at the same addresses."""

    def __init__(self, gpu: Gpu, backends: Backends, size: int = 0) -> None:
        self.batch = EMPTY_BATCH
        self._gpu, self._backends, self._size = gpu, backends, size
        self._memory, self._state_memory = (
            torch.empty(3 * (size + 4), dtype=torch.int32, device=gpu.device) if size else None
            for _ in range(2)
        )
        self._states: StatePlan[Tensor] | None = None
        self._attention: dict[tuple[Heads, bool], Attention] = {}

    def bind(self, batch: Batch, tokens: int = 0) -> None:
        """Pad to `tokens`, with sequences of one token that write nothing."""
        self.batch, self._padding = batch, max(tokens - len(batch.token_ids), 0)
        first = int(batch.sequences.max(initial=-1)) + 1
        self._whole = whole = Batch(
            _padded(batch.token_ids, self._padding),
            _padded(batch.positions, self._padding),
            np.concatenate([batch.sequences, np.arange(first, first + self._padding, dtype=np.int32)]),
            _padded(batch.outputs, max(self._size - len(batch.outputs), 0)),
            batch.tables,
        )
        arrays = [whole.token_ids, whole.positions, whole.outputs]
        self.token_ids, self.positions, self.outputs = self._gpu.upload(arrays, into=self._memory)
        for (heads, _), attention in self._attention.items():
            self._plan(attention, heads)
        if self._states:
            self._states = self._plan_states()

    def states(self) -> StatePlan[Tensor]:
        self._states = self._states or self._plan_states()
        return self._states

    def _plan_states(self) -> StatePlan[Tensor]:
        table = self.batch.states or StateTable(_NONE, _NONE)
        table = StateTable(_padded(table.own, self._padding, -1), _padded(table.saves, self._padding, -1))
        return StatePlan(*self._gpu.upload(plan_states(self._whole, table), into=self._state_memory))

    def attention(self, heads: Heads, sinks: bool) -> Attention:
        if (heads, sinks) not in self._attention:
            self._attention[heads, sinks] = self._backends.make(heads, sinks, self._size)
            self._plan(self._attention[heads, sinks], heads)
        return self._attention[heads, sinks]

    def _plan(self, attention: Attention, heads: Heads) -> None:
        table, padding = self._whole.tables.get(heads.pool, _EMPTY_TABLE), self._padding
        table = SlotTable(table.slots, _padded(table.starts, padding), _padded(table.shared, padding))
        attention.bind(self._whole, table, padding)
