"""Hands out the numbers of one pool's slots."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

Slots = NDArray[np.int32]


class SlotPool:
    """Freed slots are used again before fresh ones, so that untouched memory stays untouched."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._freed = np.empty(capacity, np.int32)
        self._freed_count = 0
        self._fresh = 0

    @property
    def available(self) -> int:
        return self.capacity - self._fresh + self._freed_count

    def take(self, into: Slots) -> None:
        """Fill `into` with slots, of which enough must be available."""
        reused = min(len(into), self._freed_count)
        if reused:
            self._freed_count -= reused
            into[:reused] = self._freed[self._freed_count : self._freed_count + reused]
        if fresh := len(into) - reused:
            into[reused:] = np.arange(self._fresh, self._fresh + fresh)
            self._fresh += fresh

    def free(self, slots: Slots) -> None:
        self._freed[self._freed_count : self._freed_count + len(slots)] = slots
        self._freed_count += len(slots)

    def take_one(self) -> int:
        self.take(slots := np.empty(1, np.int32))
        return int(slots[0])

    def free_one(self, slot: int) -> None:
        self.free(np.array([slot], np.int32))

    def check(self, in_use: Iterable[Slots]) -> None:
        """Assert that every slot is either free or in `in_use`, exactly once."""
        slots = np.concatenate([self._freed[: self._freed_count], *in_use])
        counts = np.bincount(slots, minlength=self._fresh)
        assert len(counts) == self._fresh, "a slot is in use that was never handed out"
        assert (counts > 0).all(), f"slots {np.flatnonzero(counts == 0)} leaked"
        assert (counts == 1).all(), f"slots {np.flatnonzero(counts > 1)} have two owners"
