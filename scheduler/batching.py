"""Lays a planned step out as flat arrays."""

from collections.abc import Iterable, Sequence

import numpy as np

from radixserve.cache import Order
from radixserve.engine.step import NO_LOGPROBS, SAMPLE, Choices, Step
from radixserve.ops.batch import Batch, Ints, SlotTable
from radixserve.scheduler.messages import Generate
from radixserve.scheduler.planner import Work


def build_step(works: list[Work], pools: Iterable[str], orders: Sequence[Order]) -> Step:
    """Sorts `works` so that shared prefixes are neighbours. The output rows follow that order."""
    works.sort(key=lambda work: work.request.neighbourhood)
    token_ids: list[int] = []
    positions: list[int] = []
    sequences: list[int] = []
    outputs: list[int] = []
    rows: list[tuple[Generate, int]] = []
    for sequence, (request, _, start, end, scoring, samples) in enumerate(works):
        offset = len(token_ids) - start
        token_ids += request.tokens[start:end]
        if end > len(request.tokens):  # still in the engine
            token_ids.append(-1 - request.sampled_row)
        positions += range(start, end)
        sequences += [sequence] * (end - start)
        for position in scoring:
            outputs.append(offset + position)
            rows.append((request.spec, request.tokens[position + 1]))
        if samples:
            request.sampled_row = len(rows)
            outputs.append(offset + end - 1)
            rows.append((request.spec, SAMPLE))
    tables = {pool: _table([work.lease.slots(pool) for work in works]) for pool in pools if works}
    batch = Batch(_ints(token_ids), _ints(positions), _ints(sequences), _ints(outputs), tables)
    return Step(batch, _choices(rows), orders)


def _ints(values: list[int]) -> Ints:
    return np.array(values, np.int32)


def _table(rows: list[Ints]) -> SlotTable:
    slots, lengths = np.concatenate(rows), _ints([len(row) for row in rows])
    starts = np.cumsum(lengths, dtype=np.int32) - lengths
    # A slot belongs to one prefix, so two rows that agree at a position agree on all before it:
    # one binary search serves every pair of neighbours.
    shared, limit = np.zeros_like(lengths), np.minimum(lengths[:-1], lengths[1:])
    for bit in reversed(range(int(limit.max(initial=0)).bit_length())):
        tried = np.minimum(shared[1:] + (1 << bit), limit)
        same = slots[starts[:-1] + tried - 1] == slots[starts[1:] + tried - 1]
        np.copyto(shared[1:], tried, where=same)
    return SlotTable(slots, starts, shared)


def _choices(rows: list[tuple[Generate, int]]) -> Choices:
    specs = [spec for spec, _ in rows]
    return Choices(
        targets=_ints([target for _, target in rows]),
        top_logprobs=_ints([NO_LOGPROBS if s.top_logprobs is None else s.top_logprobs for s in specs]),
        seeds=np.array([spec.seed for spec in specs], np.uint64),
        temperature=np.array([s.temperature if target == SAMPLE else 0 for s, target in rows], np.float32),
        top_k=_ints([spec.top_k for spec in specs]),
        top_p=np.array([spec.top_p for spec in specs], np.float32),
        min_p=np.array([spec.min_p for spec in specs], np.float32),
    )
