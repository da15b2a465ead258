"""Divides a step's recurrent work into pieces for the GPU. A plan is plain data, made with NumPy."""

from typing import Generic, NamedTuple, TypeVar

import numpy as np
from torch import Tensor

from radixserve.ops.batch import Batch, Ints, StateTable

CHUNK = 64  # tokens in a chunk: the height of one Hopper matrix instruction

Array = TypeVar("Array", Ints, Tensor)


class StatePlan(NamedTuple, Generic[Array]):
    """The work of a step's delta nets.

    A sequence with one token in the step is a *single*. Any other is a *run*, which is cut into chunks. A
    token after which the state is saved always ends a chunk.
    """

    singles: Array  # [singles, 3]: the token, the sequence's state (-1 for padding), and the state to save to
    chunks: Array  # [chunks, 4]: the first token, the token count, the state to save to, and the run
    runs: Array  # [runs, 2]: the first chunk, and the chunk after the last
    own: Array  # [runs]: the sequence's state


def plan_states(batch: Batch, table: StateTable) -> StatePlan[Ints]:
    count = np.bincount(batch.sequences)
    ends, long = np.cumsum(count), count > 1
    token = ends[~long] - 1
    singles = np.stack([token, table.own[~long], table.saves[token]], axis=1, dtype=np.int32)

    chunks: list[tuple[int, int, int, int]] = []
    runs = []
    for run, (first, end) in enumerate(zip((ends - count)[long].tolist(), ends[long].tolist(), strict=True)):
        begin = len(chunks)
        for stop in [*(first + 1 + np.flatnonzero(table.saves[first:end] >= 0)).tolist(), end]:
            while first < stop:
                size = min(stop - first, CHUNK)
                chunks.append((first, size, table.saves[first + size - 1], run))
                first += size
        runs.append((begin, len(chunks)))
    return StatePlan(singles, np.array(chunks, np.int32), np.array(runs, np.int32), table.own[long])
