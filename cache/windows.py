"""The window pool's cached entries, and the order in which they go."""

import itertools
from collections import OrderedDict

import numpy as np

from radixserve.cache.pool import SlotPool, Slots


class Windows:
    """An entry belongs to a token of the tree, which its slot in the full pool names.

    So entries come and go without splitting a node. Those that no request holds wait in two queues:
    first all that are far from any resume point, then those near one, each in the order of last use.
    """

    def __init__(self, full_slots: int, pool: SlotPool) -> None:
        self.evictable = 0
        self._pool = pool
        # Zeros take no memory until they are written, so this holds slots plus one, and 0 for none.
        self._entry_of = np.zeros(full_slots, np.int32)
        self._token_of = np.zeros(pool.capacity, np.int32)
        self._holders = np.zeros(pool.capacity, np.int32)
        self._near = np.zeros(pool.capacity, np.bool_)
        # Entries that were let go together queue as one run. Its number is odd if they are near, never 0.
        self._run_of = np.zeros(pool.capacity, np.int64)
        self._queues: tuple[OrderedDict[int, Slots], ...] = OrderedDict(), OrderedDict()
        self._numbers = itertools.count(1)

    def of(self, tokens: Slots) -> Slots:
        """Each token's entry, or -1."""
        return self._entry_of[tokens] - 1

    def offer(self, tokens: Slots, entries: Slots) -> None:
        """Cache a request's entries, and have it hold them. It is switched to those cached already."""
        cached = self.of(tokens)
        known = cached >= 0
        self._pool.free(entries[known])
        self.hold(cached[known])
        new = entries[~known]
        self._entry_of[tokens[~known]], self._token_of[new] = new + 1, tokens[~known]
        self._holders[new], self._near[new] = 1, False
        entries[known] = cached[known]

    def hold(self, entries: Slots) -> None:
        self._unqueue(entries)
        self._holders[entries] += 1

    def favour(self, entries: Slots) -> None:
        """Note that these, which are held, are the window of a resume point."""
        self._near[entries] = True

    def let_go(self, entries: Slots) -> None:
        self._holders[entries] -= 1
        idle = entries[self._holders[entries] == 0]
        self.evictable += len(idle)
        for near, queue in enumerate(self._queues):
            if len(run := idle[self._near[idle] == near]):
                self._run_of[run] = number = 2 * next(self._numbers) + near
                queue[number] = run

    def evict(self, count: int) -> None:
        for queue in self._queues:
            while count and queue:
                count -= self.forget(self._token_of[next(iter(queue.values()))[:count]])

    def forget(self, tokens: Slots) -> int:
        """Free these tokens' entries, which nobody holds. Returns how many they had."""
        entries = self.of(tokens)
        entries = entries[entries >= 0]
        self._entry_of[tokens] = 0
        self._unqueue(entries)
        self._pool.free(entries)
        return len(entries)

    def check(self, tokens: Slots, held: Slots) -> None:
        """Assert that the entries of the tree's `tokens` are each queued, or held as often as in `held`."""
        entries = self.of(tokens)
        tokens, entries = tokens[entries >= 0], entries[entries >= 0]
        holders = np.bincount(held, minlength=entries.max(initial=0) + 1)[entries]
        assert np.array_equal(self._token_of[entries], tokens), "an entry has the wrong token"
        assert np.array_equal(self._holders[entries], holders), "a wrong count of holders"
        queued = [slot for queue in self._queues for run in queue.values() for slot in run.tolist()]
        assert sorted(queued) == sorted(entries[holders == 0].tolist()), (
            "an entry is never evicted, or not safely"
        )
        assert len(queued) == self.evictable, "a wrong evictable total"

    def _unqueue(self, entries: Slots) -> None:
        numbers, self._run_of[entries] = self._run_of[entries], 0
        self.evictable -= int(np.count_nonzero(numbers))
        for number in set(numbers.tolist()) - {0}:
            queue = self._queues[number % 2]
            queue[number] = run = queue[number][self._run_of[queue[number]] == number]
            if not len(run):
                del queue[number]
