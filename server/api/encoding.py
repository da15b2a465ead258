"""Encodes JSON piece by piece, so that a long list of log-probabilities is never in memory as a whole."""

import asyncio
import itertools
from collections.abc import AsyncIterator, Iterable, Iterator
from typing import Any

from msgspec import Raw, json

GAP = b"\0"  # marks the place of a lazy array. JSON escapes this byte, so it occurs nowhere else.
ITEMS_PER_PIECE = 16
CHUNK_BYTES = 128 << 10  # Making a chunk takes a few milliseconds, for which other requests wait.


def json_pieces(content: Any, before: bytes = b"", after: bytes = b"") -> Iterable[bytes]:
    """Encode `content`. An iterator in it is a lazy array, whose items are made only as they are written."""
    arrays: list[Iterator[Any]] = []

    # Python would evaluate unquoted annotations here for every event of a stream.
    def leave_gap(items: "Iterable[Any]") -> Raw:
        arrays.append(iter(items))
        return Raw(GAP)

    encoded = before + json.encode(content, enc_hook=leave_gap) + after
    return _fill_gaps(encoded, arrays) if arrays else [encoded]


def _fill_gaps(encoded: bytes, arrays: list[Iterator[Any]]) -> Iterator[bytes]:
    *texts, last = encoded.split(GAP)
    for text, items in zip(texts, arrays, strict=True):
        yield text + b"["
        comma = b""
        while some := list(itertools.islice(items, ITEMS_PER_PIECE)):
            yield comma + json.encode(some)[1:-1]
            comma = b","
        yield b"]"
    yield last


async def in_chunks(pieces: Iterable[bytes]) -> AsyncIterator[tuple[bytes, bool]]:
    """Join pieces into chunks, since a write costs more than a piece. Each comes with whether more follow."""
    chunk: list[bytes] = []
    size = 0
    for piece in pieces:
        if size >= CHUNK_BYTES:
            yield b"".join(chunk), True
            chunk, size = [], 0
            await asyncio.sleep(0)
        chunk.append(piece)
        size += len(piece)
    yield b"".join(chunk), False
