"""Cuts a step's attention into work for the GPU. It is plain data, made with NumPy.

A query can have several *results*, each over some of its keys, which are merged at the end. Results are
numbered: token t's first is t, and the further ones follow the last token's.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from radixserve.ops.batch import Batch, Ints, SlotTable

# Fewer shared keys than this cost less to read again than their result does to write and merge.
MIN_SHARED = 128
# Sharing takes two more launches a layer, which is about the time to read this many slots.
MIN_SAVED = 4096
# Groups within groups: a system prompt, a few-shot prefix, a question asked n times.
LEVELS = 3
# A shorter run of keys would spend more on starting and merging than on reading.
MIN_SPLIT = 128


class Spans(NamedTuple):
    """In each, results [first, first + queries) read the keys at [low, high), in slots[start + position]."""

    first: Ints
    queries: Ints
    start: Ints
    low: Ints
    high: Ints

    def take(self, index: Ints | slice) -> "Spans":
        return Spans(*(column[index] for column in self))


@dataclass(slots=True)
class Plan:
    spans: Spans  # each sequence's own keys, then those that groups share
    slots: Ints  # those of each span, in turn
    tokens: Ints  # each result's token


def _expand(counts: Ints) -> tuple[Ints, Ints]:
    """Each index as often as its count, and beside it 0, 1, 2 and so on."""
    index = np.repeat(np.arange(len(counts), dtype=np.int32), counts)
    return index, (np.arange(len(index)) - _offsets(counts)[index]).astype(np.int32)


def _offsets(counts: Ints) -> Ints:
    return np.cumsum(counts, dtype=np.int32) - counts


def _groups(decoding: Ints, positions: Ints, shared: Ints) -> list[tuple[Ints, int, int]]:
    """Sequences that are worth reading keys [low, high) together, outermost first.

    Only those with one query take part: a prompt's many queries fill tiles by themselves.
    """
    if len(decoding) < 2:
        return []
    common = np.minimum.reduceat(shared[: decoding[-1] + 1], decoding[:-1] + 1)
    common = np.minimum(common, np.minimum(positions[:-1], positions[1:]))
    covered, groups = np.zeros_like(common), []
    for _ in range(LEVELS):
        edges = np.flatnonzero(np.diff(common - covered >= MIN_SHARED, prepend=False, append=False)).tolist()
        for begin, end in zip(edges[::2], edges[1::2], strict=True):
            low, high = int(covered[begin]), int(common[begin:end].min())
            groups.append((decoding[begin : end + 1], low, high))
            covered[begin:end] = high
    saved = sum((len(members) - 1) * (high - low) for members, low, high in groups)
    return groups if saved >= MIN_SAVED else []


def plan_attention(batch: Batch, table: SlotTable, window: int) -> Plan:
    count = np.bincount(batch.sequences).astype(np.int32)
    first = _offsets(count)
    positions = batch.positions[first]
    low = np.maximum(positions + 1 - window, 0) if window else np.zeros_like(first)
    decoding = np.flatnonzero((count == 1) & (not window)).astype(np.int32)

    tokens, results, shared = [np.arange(len(batch.positions), dtype=np.int32)], len(batch.positions), []
    for members, begin, end in _groups(decoding, positions[decoding], table.shared):
        shared.append((results, len(members), table.starts[members[0]], begin, end))
        tokens.append(first[members])
        results += len(members)
        low[members] = end
    own = np.stack([first, count, table.starts, low, positions + count])
    spans = Spans(*np.concatenate([own, np.array(shared, np.int32).reshape(-1, len(own)).T], axis=1))

    # Only what is read goes to the GPU, so a shared prefix's slots go once.
    runs = zip((spans.start + spans.low).tolist(), (spans.start + spans.high).tolist(), strict=True)
    slots = np.concatenate([table.slots[begin:end] for begin, end in runs])
    return Plan(
        spans._replace(start=_offsets(spans.high - spans.low) - spans.low), slots, np.concatenate(tokens)
    )


def cut_tiles(
    spans: Spans, tokens: Ints, positions: Ints, window: int, height: int, splits: int
) -> tuple[Ints, Ints]:
    """Spans of at most `height` queries, longest first, and the tokens of all results.

    Long runs of keys are split, at most `splits` times in all, so that few queries still fill the GPU.
    """
    index, nth = _expand(-(-spans.queries // height))
    first, count, start, low, high = spans.take(index)
    first, count = first + nth * height, np.minimum(count - nth * height, height)
    high = np.minimum(high, positions[tokens[first + count - 1]] + 1)
    if window:
        low = np.maximum(low, positions[tokens[first]] + 1 - window)

    lengths = (high - low).astype(np.int64)
    parts = -(-lengths // max(-(-int(lengths.sum()) // splits), MIN_SPLIT))
    index, nth = _expand(parts)
    first, count, start, low, _ = Spans(first, count, start, low, high).take(index)
    low, high = (low + lengths[index] * edge // parts[index] for edge in (nth, nth + 1))
    further = nth > 0
    tile, query = _expand(count[further])
    more_tokens = tokens[first[further][tile] + query]
    first[further] = len(tokens) + _offsets(count[further])
    tiles = np.stack([first, count, start, low, high], axis=1, dtype=np.int32)
    return tiles[np.argsort(low - high, kind="stable")], np.concatenate([tokens, more_tokens])


def list_merges(tokens: Ints, queries: int) -> tuple[Ints, Ints]:
    """For each token with further results: itself, and where the second array lists them."""
    counts = np.bincount(tokens[queries:]).astype(np.int32)
    merged, offsets = np.flatnonzero(counts), _offsets(counts)
    merges = np.stack([merged, offsets[merged], (offsets + counts)[merged]], axis=1, dtype=np.int32)
    return merges, (queries + np.argsort(tokens[queries:], kind="stable")).astype(np.int32)
