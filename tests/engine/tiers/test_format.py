"""format-1/ holds entries as that format first stored them. It never changes: a new format gets its own."""

import hashlib
import shutil
import struct
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import xxhash

from radixserve.cache import RadixKey
from radixserve.cache.base import Order
from radixserve.engine.options import EngineOptions
from radixserve.engine.tiers.disk import Disk
from radixserve.engine.tiers.setup import fingerprint
from radixserve.engine.tiers.stack import Stack
from radixserve.pools import Window

FIXTURE = Path(__file__).parent / "format-1"
FINGERPRINT = bytes(range(32))
# A salt, a window, the length to resume at, and what is stored for it: the pool, and the first position.
PREFIXES = {
    "full": (None, 0, 128, {"full": 0}),
    "window": ("", 16, 128, {"full": 0, "window": 64}),
    "recurrent": ("sél", 0, 70, {"full": 0, "recurrent": 69}),
}


def stack(folder, kind):
    _, window, _, pools = PREFIXES[kind]
    window = Window(window) if window else None
    return Stack([Disk(str(folder), 10**6, FINGERPRINT)], FINGERPRINT, dict.fromkeys(pools, 2), window)


def order(kind, pool, start, length):
    none = np.empty(0, np.int32)
    return Order(1, "find", pool, none, none, RadixKey(range(1000, 1000 + length), PREFIXES[kind][0]), start)


def content(start, length):
    return np.arange(start, length, dtype="<u2").tobytes()


def files(folder):
    return {file.relative_to(folder): file.read_bytes() for file in folder.glob("v1/*/*")}


def save_all(folder):
    for kind, (_, _, length, pools) in PREFIXES.items():
        for pool, start in pools.items():
            stack(folder, kind).save(
                order(kind, pool, start, length), memoryview(content(start, length)), int
            )


@pytest.mark.parametrize("kind", PREFIXES)
def test_stored_entries_open_whole(tmp_path, kind):
    tiers, (_, _, length, pools) = stack(shutil.copytree(FIXTURE, tmp_path / "cache"), kind), PREFIXES[kind]
    assert tiers.find(order(kind, "full", 0, 150), int) == (length, "disk")
    for pool, start in pools.items():
        loaded = b"".join(data for _, data in tiers.load(order(kind, pool, start, length)))
        assert loaded == content(start, length)


def test_the_same_files_are_written_today(tmp_path):
    save_all(tmp_path)
    assert files(tmp_path) == files(FIXTURE) != {}


def test_an_entry_is_as_the_docs_say():
    tokens, payload = struct.pack("<70i", *range(1000, 1070)), content(69, 70)
    name = hashlib.sha256(FINGERPRINT + hashlib.sha256("recurrent\0sél".encode()).digest() + tokens).digest()
    header = b"RDXSERVE" + struct.pack("<IIQ32sQ", 1, 0, 2, name, xxhash.xxh3_64_intdigest(payload))
    assert (FIXTURE / "v1" / FINGERPRINT.hex() / name.hex()).read_bytes() == header + payload


def test_a_model_keeps_its_fingerprint(tmp_path):
    (tmp_path / "config.json").write_text('{"b": 1, "a": [0.5]}')
    (weights := tmp_path / "weights").write_bytes(b"weights")
    ops = SimpleNamespace(dtype=torch.bfloat16, numerics="avx2")
    found = fingerprint(tmp_path, [weights], EngineOptions(), ops, b"probe")
    assert found.hex() == "9714da0b9a71a158f5b41705ed4b869fc9fb0845b1f0a00af8bff7c5f3e0db44"
