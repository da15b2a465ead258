"""Decides which waiting requests start to run. Each asks the cache for its hit as it starts."""

import math
from bisect import bisect_left, insort
from collections.abc import Callable
from itertools import accumulate

from radixserve.cache import Lookup, MatchPrefixParams
from radixserve.cache.protocol import SchedulerCache
from radixserve.scheduler.queue import MIN_SHARED, Queue
from radixserve.scheduler.request import Request
from radixserve.scheduler.shares import Shares
from radixserve.scheduler.stats import Stats

# Slots left for each running request to grow into, so that admitting one request does not preempt another.
HEADROOM = 16
STEPS_IN_FLIGHT = 2
# A request with at most this many tokens to compute is short. If not even that fits, memory is simply full.
SHORT_TOKENS = 256
# Shorter requests pass a long one that does not fit, until it has waited for this many steps.
PATIENCE_STEPS = 1000


class Admission:
    """Moves requests from the queue to the running batch, as places, memory and the prefill budget allow."""

    def __init__(
        self,
        queue: Queue,
        running: list[Request],
        cache: SchedulerCache,
        stats: Stats,
        preempt: Callable[[Request], None],
        *,
        places: int,
        prefill_tokens: int,
    ) -> None:
        self.shares = Shares(queue, running)
        self._queue, self._running, self._cache, self._stats = queue, running, cache, stats
        self._preempt, self._places, self._prefill_tokens = preempt, places, prefill_tokens

    def admit(self, step: int) -> None:
        running, queue = self._running, self._queue
        if self._settled():
            return
        prefilling = [request for request in running if request.num_computed_tokens + 1 < len(request.tokens)]
        pending = sorted(request.num_pending_tokens for request in prefilling)
        longest = self._longest_admissible(pending)
        longest_that_may_pass = math.inf  # while a request that does not fit is ahead
        reserved = 0  # slots for the requests that wait for a tier
        outranked: set[str | None] = set()  # salts that have no claim to another place
        for request in self.shares.ranked():
            if request.salt in outranked or queue.uncached(request) > min(longest, longest_that_may_pass):
                continue
            if len(running) == self._places and not self.shares.victim(request):
                outranked.add(request.salt)
                continue
            if _should_wait_for_prefix(request, prefilling, queue, self._cache):
                continue
            key, lookup = request.reusable(), request.lookup
            tiers_answered = self._cache.look_up(key, lookup)
            if tiers_answered and not self._lease(request, sum(pending) + reserved):
                if queue.uncached(request) <= SHORT_TOKENS or step - request.arrival > PATIENCE_STEPS:
                    return
                longest_that_may_pass = queue.uncached(request) / 2
            elif not tiers_answered or self._cache.fetch(request, key, lookup):
                reserved += len(request.tokens) - (lookup.length if lookup.spent else lookup.start)
            else:
                self._start(request)
                prefilling.append(request)
                insort(pending, request.num_pending_tokens)
                longest = self._longest_admissible(pending)
                if self._settled():
                    return

    def _settled(self) -> bool:
        """Whether every place is taken, and no waiting request can claim one."""
        return len(self._running) == self._places and not self.shares.contested()

    def _longest_admissible(self, pending: list[int]) -> float:
        """The most uncached tokens of a request that may start beside prompts with `pending` tokens left.

        A request waits while running prompts fill the prefill budget, unless those are over twice as long.
        """
        filling = bisect_left(list(accumulate(pending)), self._prefill_tokens)
        return (pending[filling] - 1) // 2 if filling < len(pending) else math.inf

    def _lease(self, request: Request, promised: int) -> bool:
        """Give the request a lease on its cache hit, if it fits beside the slots `promised` to others."""
        while True:
            hit = self._cache.match_prefix(MatchPrefixParams(request.reusable(), request, cow_mamba=True))
            uncached, headroom = len(request.tokens) - hit.length, HEADROOM * len(self._running)
            at_once = STEPS_IN_FLIGHT * self._prefill_tokens + headroom
            if self._cache.has_room(request, uncached + promised + headroom, at_once):
                return True
            self._cache.release(request)
            # A long prompt might not fit even after many preemptions, so only a short one causes any.
            if uncached > SHORT_TOKENS or not (victim := self.shares.victim(request)):
                return False
            self._preempt(victim)

    def _start(self, request: Request) -> None:
        assert request.lease
        if len(self._running) == self._places and (victim := self.shares.victim(request)):
            self._preempt(victim)
        first_time = request.num_cached_tokens is None
        request.resume_at(request.lease.length)
        if first_time and not request.decoding:  # A paused stream that comes back has been counted already.
            self._stats.admit(request, request.lookup)
        request.lookup = Lookup()
        # With its first slot it takes its recurrent state, which the next request must not count as free.
        self._cache.allocate(request, request.lease.length + 1)
        self._queue.remove(request)
        self._running.append(request)


def _should_wait_for_prefix(
    request: Request, prefilling: list[Request], queue: Queue, cache: SchedulerCache
) -> bool:
    """Whether a running request is about to publish the tokens that this one would compute next."""
    if not prefilling:
        return False
    cached, reusable = queue.probe(request), len(request.reusable().token_ids)
    for other in prefilling:
        # Compare tokens that the other request has not published yet. Its published ones gave no longer hit.
        end = max(cached + MIN_SHARED, other.num_computed_tokens + 1)
        last = slice(end - MIN_SHARED, end)
        alike = end <= reusable and other.tokens[last] == request.tokens[last]  # a cheap test first
        if alike and cache.would_share(request.key(end), other.key(end)):
            return True
    return False
