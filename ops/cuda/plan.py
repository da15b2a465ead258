"""Cuts a step's attention into work for the GPU. It is plain data, made with NumPy.

A query can have several *results*, each over some of its keys, which are merged at the end. Results are
numbered: token t's first is t, and the further ones follow the last token's.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from radixserve.ops.batch import Batch, Ints, SlotTable
from radixserve.ops.specs import Heads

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
    spans: Spans  # each sequence's own keys, then those that groups share, and any before those
    slots: Ints  # those of each span, in turn
    tokens: Ints  # each result's token


def _expand(counts: Ints) -> tuple[Ints, Ints]:
    """Each index as often as its count, and beside it 0, 1, 2 and so on."""
    index = np.repeat(np.arange(len(counts), dtype=np.int32), counts)
    return index, (np.arange(len(index)) - _offsets(counts)[index]).astype(np.int32)


def _offsets(counts: Ints) -> Ints:
    return np.cumsum(counts, dtype=np.int32) - counts


def oldest_keys(positions: Ints, heads: Heads) -> Ints:
    """The first position that each query sees."""
    if not heads.window:
        return np.zeros_like(positions)
    oldest = positions // heads.window * heads.window if heads.chunked else positions + 1 - heads.window
    return np.maximum(oldest, 0, dtype=np.int32)


def _groups(decoding: Ints, positions: Ints, shared: Ints, oldest: Ints) -> list[tuple[Ints, int, int]]:
    """Sequences that are worth reading keys [low, high) together, outermost first.

    Only those with one query take part: a prompt's many queries fill tiles by themselves.
    """
    if len(decoding) < 2:
        return []
    common = np.minimum.reduceat(shared[: decoding[-1] + 1], decoding[:-1] + 1)
    common = np.minimum(common, np.minimum(positions[:-1], positions[1:]))
    # Slots are in common only where all windows reach, those of the prompts in between included.
    covered = np.maximum.reduceat(oldest[: decoding[-1] + 1], decoding[:-1] + 1)
    covered, groups = np.maximum(covered, oldest[decoding[:-1]]), []
    for _ in range(LEVELS - bool(oldest.any())):  # The keys before a window's group take one level's room.
        edges = np.flatnonzero(np.diff(common - covered >= MIN_SHARED, prepend=False, append=False)).tolist()
        for begin, end in zip(edges[::2], edges[1::2], strict=True):
            low, high = int(covered[begin:end].max()), int(common[begin:end].min())
            if high - low >= MIN_SHARED:
                groups.append((decoding[begin : end + 1], low, high))
                covered[begin:end] = high
    saved = sum((len(members) - 1) * (high - low) for members, low, high in groups)
    return groups if saved >= MIN_SAVED else []


def plan_attention(batch: Batch, table: SlotTable, oldest: Ints, padding: int = 0) -> Plan:
    """The last `padding` sequences have one token, and read slot 0 whatever the table says."""
    count = np.bincount(batch.sequences).astype(np.int32)
    first = _offsets(count)
    positions, low = batch.positions[first], oldest[first]
    decoding = np.flatnonzero(count == 1).astype(np.int32)

    tokens, results, shared = [np.arange(len(batch.positions), dtype=np.int32)], len(batch.positions), []
    for members, begin, end in _groups(decoding, positions[decoding], table.shared, low):
        shared.append((results, len(members), table.starts[members[0]], begin, end))
        tokens.append(first[members])
        results += len(members)
        behind = members[low[members] < begin]  # Their windows start before the others'.
        for member, start in zip(behind.tolist(), table.starts[behind].tolist(), strict=True):
            shared.append((results, 1, start, low[member], begin))
            results += 1
        tokens.append(first[behind])
        low[members] = end
    own = np.stack([first, count, table.starts, low, positions + count])
    spans = Spans(*np.concatenate([own, np.array(shared, np.int32).reshape(-1, len(own)).T], axis=1))

    # Only what is read goes to the GPU, so a shared prefix's slots go once.
    runs = zip((spans.start + spans.low).tolist(), (spans.start + spans.high).tolist(), strict=True)
    slots = np.concatenate([table.slots[begin:end] for begin, end in runs])
    offsets = _offsets(spans.high - spans.low)
    slots[offsets[len(count) - padding : len(count)]] = 0
    return Plan(spans._replace(start=offsets - spans.low), slots, np.concatenate(tokens))


def cut_tiles(
    spans: Spans, tokens: Ints, positions: Ints, oldest: Ints, height: int, splits: int
) -> tuple[Ints, Ints]:
    """Spans of at most `height` queries, longest first, and the tokens of all results.

    Long runs of keys are split, at most `splits` times in all, so that few queries still fill the GPU.
    """
    index, nth = _expand(-(-spans.queries // height))
    first, count, start, low, high = spans.take(index)
    first, count = first + nth * height, np.minimum(count - nth * height, height)
    high = np.minimum(high, positions[tokens[first + count - 1]] + 1)
    low = np.maximum(low, oldest[tokens[first]])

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
