"""The format of what tiers store, as docs/tiers.md states it. Stored entries must stay readable."""

import hashlib
import struct
from collections.abc import Iterable, Iterator

import xxhash

from radixserve.prefix import TOKEN_BYTES

VERSION = 1
MAGIC = b"RDXSERVE"
# Magic, version, four zeros, the payload's length, the entry's name and the payload's checksum.
HEADER = struct.Struct("<8sI4xQ32sQ")


class BadEntry(Exception):
    """An entry cannot be used. The message continues the sentence "The entry ..."."""


def names(
    fingerprint: bytes, kind: str, namespace: str | None, tokens: bytes, ends: Iterable[int]
) -> Iterator[bytes]:
    """The names of the entries that end at the ascending `ends`. A name hashes all that decides the bytes."""
    salt = b"" if namespace is None else b"\0" + namespace.encode("utf-8", "surrogatepass")
    digest, start = hashlib.sha256(fingerprint + hashlib.sha256(kind.encode() + salt).digest()), 0
    for end in ends:
        digest.update(memoryview(tokens)[start * TOKEN_BYTES : end * TOKEN_BYTES])
        start = end
        yield digest.digest()


def header(name: bytes, payload: memoryview) -> bytes:
    return HEADER.pack(MAGIC, VERSION, len(payload), name, xxhash.xxh3_64_intdigest(payload))


def payload(name: bytes, entry: bytearray, size: int) -> memoryview:
    """The entry's payload. Raises BadEntry unless it is undamaged, has this name, and has `size` bytes."""
    if len(entry) != HEADER.size + size:
        raise BadEntry(f"does not have the expected {HEADER.size + size:,} bytes")
    magic, version, length, named, checksum = HEADER.unpack_from(entry)
    content = memoryview(entry)[HEADER.size :]
    if (magic, version) != (MAGIC, VERSION):
        raise BadEntry(f"is not in format {VERSION}")
    if (named, length) != (name, size):
        raise BadEntry("belongs under another name")
    if checksum != xxhash.xxh3_64_intdigest(content):
        raise BadEntry("fails its checksum")
    return content
