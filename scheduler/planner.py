"""Decides which tokens a step computes. It needs requests and a cache, and no model."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from radixserve.cache import BasePrefixCache, Lease, MatchPrefixParams
from radixserve.scheduler.queue import Queue
from radixserve.scheduler.request import Request

# Sharing fewer tokens than this saves less than the step spent waiting for them.
MIN_SHARED = 8
# Slots left for each running request to grow into, so that admitting one does not preempt another.
HEADROOM = 16


@dataclass(frozen=True)
class Budget:
    prefill_tokens: int  # a step; requests that are one token behind ride free
    running: int


class Work(NamedTuple):
    """Tokens [start, end) of a request. It is void if the request no longer holds that lease."""

    request: Request
    lease: Lease
    start: int
    end: int
    scoring: range  # positions whose logits score the prompt
    samples: bool


def plan_batch(queue: Queue, running: list[Request], cache: BasePrefixCache, budget: Budget) -> list[Work]:
    """Let running requests catch up, oldest first, and admit waiting ones with what is left."""
    works: list[Work] = []
    left, before = budget.prefill_tokens, len(running)

    def catch_up(request: Request) -> int:
        """Returns how much of the budget it took."""
        decoding = request.behind == 1 and request.scheduled >= len(request.spec.prompt)
        count = 1 if decoding else min(request.behind, left)
        if not (count and request.lease and request.lease.ready):
            return 0
        if not _allocate(request, request.scheduled + count, queue, running, cache):
            return 0
        works.append(_schedule(request, count))
        return 0 if decoding else count

    for request in running:  # Preemption shortens this list, but only from its end.
        left -= catch_up(request)
    if left and queue and before == len(running) < budget.running:
        for request in _admissions(queue, running, cache):
            left -= catch_up(request)
            if not left or len(running) == budget.running:
                break
    return works


def publish(request: Request, cache: BasePrefixCache) -> None:
    cache.publish(request, request.key(request.confirmed))
    _note_neighbourhood(request)


def retire(request: Request, running: list[Request], cache: BasePrefixCache) -> None:
    """Take a request out of the batch. Its work goes into the cache, not away."""
    publish(request, cache)
    cache.release(request)
    running.remove(request)


def _admissions(queue: Queue, running: list[Request], cache: BasePrefixCache) -> Iterator[Request]:
    """Waiting requests, best first, each moved to `running` only when it is asked for."""
    prefilling = [request for request in running if request.confirmed + 1 < len(request.tokens)]
    for request, cached in queue.ranked(cache):
        if _follows(request, cached, prefilling, cache):
            continue
        # A request that does not fit is not passed over, or a long one could wait for ever.
        if not _admit(request, running, cache):
            return
        queue.remove(request)
        running.append(request)
        prefilling.append(request)
        yield request


def _follows(request: Request, cached: int, prefilling: list[Request], cache: BasePrefixCache) -> bool:
    """Whether another request is about to publish the tokens that this one would compute next."""
    if cached + MIN_SHARED > len(request.reusable().token_ids):
        return False
    wanted = request.key(cached + MIN_SHARED)
    return any(cache.would_share(wanted, other.key(cached + MIN_SHARED)) for other in prefilling)


def _admit(request: Request, running: list[Request], cache: BasePrefixCache) -> bool:
    match = cache.match_prefix(MatchPrefixParams(request.reusable(), request, cow_mamba=True))
    promised = sum(other.behind + HEADROOM for other in running)
    if len(request.tokens) - match.length + promised > cache.room():
        cache.release(request)
        return False
    request.resume_at(match.length)
    if request.cached_tokens is None:
        request.cached_tokens = min(match.length, len(request.spec.prompt))
    _note_neighbourhood(request)
    return True


def _allocate(
    request: Request, length: int, queue: Queue, running: list[Request], cache: BasePrefixCache
) -> bool:
    """Find slots, preempting the newest requests for them. False if that comes to this request itself."""
    while not cache.allocate(request, length):
        victim = running[-1]
        retire(victim, running, cache)
        queue.put_back(victim)
        if victim is request:
            return False
    return True


def _schedule(request: Request, count: int) -> Work:
    assert request.lease
    start, end = request.scheduled, request.scheduled + count
    scoring = range(max(start, request.unscored.start), min(end, request.unscored.stop))
    work = Work(request, request.lease, start, end, scoring, samples=end == request.expected)
    request.scheduled = end
    request.expected += work.samples
    return work


def _note_neighbourhood(request: Request) -> None:
    assert request.lease
    request.neighbourhood = request.lease.slots()[: request.confirmed].tobytes()
