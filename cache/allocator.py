"""The free list of one pool."""

from collections.abc import Iterable

import numpy as np

from radixserve.pools import Slots


class SlotAllocator:
    """Hands out slot numbers. Freed slots go before fresh ones, so that untouched memory stays untouched."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._freed = np.empty(capacity, np.int32)  # a stack
        self._freed_count = 0
        self._fresh = 0  # the first slot that has never been handed out

    @property
    def available(self) -> int:
        return self.capacity - self._fresh + self._freed_count

    def take(self, count: int) -> Slots:
        """Hand out `count` slots, which must be available."""
        reused = min(count, self._freed_count)
        self._freed_count -= reused
        slots = np.arange(self._fresh - reused, self._fresh - reused + count, dtype=np.int32)
        slots[:reused] = self._freed[self._freed_count : self._freed_count + reused]
        self._fresh += count - reused
        return slots

    def free(self, slots: Slots | list[int]) -> None:
        self._freed[self._freed_count : self._freed_count + len(slots)] = slots
        self._freed_count += len(slots)

    def reset(self) -> None:
        """Hand out slots from the first again, so that new ones lie on few pages. All must be free."""
        assert self.available == self.capacity
        self._freed_count = self._fresh = 0

    def check(self, in_use: Iterable[Slots]) -> None:
        """Assert that every slot is either free or in `in_use`, exactly once."""
        slots = np.concatenate([self._freed[: self._freed_count], *in_use])
        counts = np.bincount(slots, minlength=self._fresh)
        assert len(counts) == self._fresh, "a slot is in use that was never handed out"
        assert (counts > 0).all(), f"slots {np.flatnonzero(counts == 0)} leaked"
        assert (counts == 1).all(), f"slots {np.flatnonzero(counts > 1)} have two owners"
