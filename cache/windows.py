"""The window pool's cached entries, and the order in which they go."""

import itertools
from collections import OrderedDict

import numpy as np

from radixserve.cache.pool import SlotPool, Slots

# An entry's rank: whether it is in the window of no resume point, of one, or of a hot one.
FAR, NEAR, HOT = range(RANKS := 3)


class Windows:
    """An entry belongs to a token of the tree, which its slot in the full pool names.

    So entries come and go without splitting a node. Those that no request holds wait in a queue for each
    rank, in the order of last use, and the lowest rank goes first. Only `most_hot` wait as hot.
    """

    def __init__(self, full_slots: int, pool: SlotPool, most_hot: int) -> None:
        self._pool, self._most_hot = pool, most_hot
        # Zeros take no memory until they are written, so this holds slots plus one, and 0 for none.
        self._entry_of = np.zeros(full_slots, np.int32)
        self._token_of = np.zeros(pool.capacity, np.int32)
        self._holders = np.zeros(pool.capacity, np.int32)
        self._ranks = np.zeros(pool.capacity, np.int8)
        # Entries that were let go together queue as one run. Its number tells its rank, and is never 0.
        self._run_of = np.zeros(pool.capacity, np.int64)
        self._queues = [OrderedDict[int, Slots]() for _ in range(RANKS)]
        self._queued = [0] * RANKS
        self._numbers = itertools.count(1)

    @property
    def evictable(self) -> int:
        return sum(self._queued)

    @property
    def hot(self) -> int:
        return self._queued[HOT]

    def of(self, tokens: Slots) -> Slots:
        """Each token's entry, or -1."""
        return self._entry_of.take(tokens) - 1  # With int32 indices, take is the faster.

    def offer(self, tokens: Slots, entries: Slots) -> None:
        """Cache a request's entries, and have it hold them. It is switched to those cached already."""
        if (known := self._entry_of.take(tokens) > 0).any():
            self._pool.free(entries[known])
            entries[known] = cached = self.of(tokens[known])
            self.hold(cached)
            tokens, entries = tokens[~known], entries[~known]
        self._entry_of[tokens], self._token_of[entries] = entries + 1, tokens
        self._holders[entries], self._ranks[entries] = 1, FAR

    def hold(self, entries: Slots) -> None:
        self._unqueue(entries)
        self._holders[entries] = self._holders.take(entries) + 1

    def favour(self, entries: Slots, rank: int = NEAR) -> None:
        """Note that these, which are held, are the window of a resume point."""
        self._ranks[entries] = np.maximum(self._ranks.take(entries), rank)

    def let_go(self, entries: Slots) -> None:
        self._holders[entries] = holders = self._holders.take(entries) - 1
        idle = entries[holders == 0]
        ranks = self._ranks.take(idle)
        for rank in set(ranks.tolist()):
            self._queue(idle[ranks == rank], rank)
        while self.hot > self._most_hot:
            self._unqueue(run := next(iter(self._queues[HOT].values())))
            self._ranks[run] = NEAR
            self._queue(run, NEAR)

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

    def _queue(self, run: Slots, rank: int) -> None:
        self._run_of[run] = number = RANKS * next(self._numbers) + rank
        self._queues[rank][number] = run
        self._queued[rank] += len(run)

    def _unqueue(self, entries: Slots) -> None:
        numbers, self._run_of[entries] = self._run_of.take(entries), 0
        for number in set(numbers.tolist()) - {0}:
            queue = self._queues[number % RANKS]
            run = queue[number]
            queue[number] = rest = run[self._run_of.take(run) == number]
            self._queued[number % RANKS] -= len(run) - len(rest)
            if not len(rest):
                del queue[number]
