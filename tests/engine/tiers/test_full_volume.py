"""The disk tier on a small volume. Its files are real, and only the volume's size is simulated."""

import errno
import os
import shutil
import tempfile

import pytest

from radixserve.engine.tiers import disk
from radixserve.engine.tiers.disk import Disk
from radixserve.engine.tiers.entry import BadEntry

ENTRY = 8192


class Volume:
    """All sizes are in entries. Unlike `size`, a `quota` shows only when a write fails with `error`."""

    def __init__(self, folder):
        self.folder, self.size, self.others = folder, 100, 0
        self.quota, self.error = float("inf"), errno.EDQUOT

    def held(self):
        return sorted(int(file.name, 16) for file in self.folder.glob("v1/*/*"))

    @property
    def free(self):
        return self.size - self.others - len(self.held())

    def tier(self, model=b"a"):
        return Disk(str(self.folder), 10**9, model * 32)

    def guard(self, create):
        def guarded(*arguments, **keywords):
            if self.free <= 0 or len(self.held()) >= self.quota:
                code = errno.ENOSPC if self.free <= 0 else self.error
                raise OSError(code, os.strerror(code))
            return create(*arguments, **keywords)

        return guarded


@pytest.fixture
def volume(tmp_path, monkeypatch):
    volume = Volume(tmp_path)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: (volume.size * ENTRY, 0, volume.free * ENTRY))
    for name in ("mkstemp", "TemporaryFile"):
        monkeypatch.setattr(tempfile, name, volume.guard(getattr(tempfile, name)))
    return volume


def write(tier, *numbers):
    for number in numbers:
        tier.write(number.to_bytes(32), b"", memoryview(bytes(ENTRY)))


@pytest.mark.parametrize("servers", [1, 2, 4])
def test_a_small_volume_keeps_the_newest_entries_and_some_free_space(volume, servers, caplog):
    tiers = [volume.tier(bytes([server % 2])) for server in range(servers)]
    assert "has room for only" in caplog.text
    for number in range(150):
        write(tiers[number % servers], number)
        assert volume.free >= 5
    held = volume.held()
    assert len(held) >= 80 and held == list(range(150 - len(held), 150))


def test_the_tier_gives_way_to_another_program_and_grows_back(volume):
    write(tier := volume.tier(), *range(50))
    volume.others = 50
    write(tier, 50)
    assert volume.free >= 10 and volume.held()[-30:] == list(range(21, 51))
    volume.others = 95
    with pytest.raises(BadEntry, match="does not fit on the volume"):
        write(tier, 51)
    volume.others = 0
    write(tier, *range(100, 180))
    assert volume.held() == list(range(100, 180))


@pytest.mark.parametrize("error", disk.NO_ROOM)
def test_a_quota_costs_the_oldest_entries_and_is_tried_again_later(volume, monkeypatch, error):
    volume.quota, volume.error = 40, error
    write(tier := volume.tier(), *range(41))
    for number in range(41, 80):
        write(tier, number)
        assert 30 <= len(held := volume.held()) <= 35 and held[-1] == number
    volume.quota = 1000
    later = disk.time.monotonic() + disk.QUOTA_SECONDS
    monkeypatch.setattr(disk.time, "monotonic", lambda: later)
    write(tier, *range(80, 110))
    assert len(volume.held()) > 55


def test_a_server_starts_on_a_full_volume_and_makes_room(volume):
    write(volume.tier(), *range(50))
    volume.others = 50
    write(volume.tier(b"b"), 50)
    assert volume.free >= 10 and volume.held()[-1] == 50


def test_a_volume_that_does_not_know_its_size_is_used(volume, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: (0, 0, 0))
    write(volume.tier(), *range(20))
    assert len(volume.held()) == 20
