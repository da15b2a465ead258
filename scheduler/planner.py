"""Decides which tokens a step computes. It needs requests and a cache, and no model."""

from collections.abc import Iterator
from dataclasses import dataclass

from msgspec import Struct

from radixserve.cache import BasePrefixCache, Lease, MatchPrefixParams
from radixserve.scheduler.queue import Queue
from radixserve.scheduler.request import Request

# Sharing fewer tokens than this saves less than the step spent waiting for them.
MIN_SHARED = 8
# Slots left for each running request to grow into, so that admitting one does not preempt another.
HEADROOM = 16
NOTHING = range(0)


@dataclass(frozen=True)
class Budget:
    prefill_tokens: int  # a step; requests that are one token behind ride free
    running: int


class Work(Struct, gc=False):
    """Tokens [start, end) of a request. It is void if the request no longer holds that lease."""

    request: Request
    lease: Lease
    start: int
    end: int
    scoring: range  # positions whose logits score the prompt
    samples: bool
    decodes: bool  # whether it is just the request's latest sample
    row: int = 0  # the output row of its sample, which follows those of `scoring`


def plan_batch(queue: Queue, running: list[Request], cache: BasePrefixCache, budget: Budget) -> list[Work]:
    """Let running requests catch up, oldest first, and admit waiting ones with what is left."""
    works, others = _decode_together(running, cache)
    left, before = budget.prefill_tokens, len(running)

    def catch_up(request: Request) -> int:
        """Returns how much of the budget it took."""
        decoding = request.behind == 1 and request.scheduled >= request.prompt_length
        count = 1 if decoding else min(request.behind, left)
        if not (count and request.lease and request.lease.ready):
            return 0
        if not _allocate(request, request.scheduled + count, queue, running, cache):
            return 0
        works.append(_schedule(request, count, decoding))
        return 0 if decoding else count

    for request in others:
        left -= catch_up(request)
    if len(running) < before:
        return [work for work in works if work.request.lease]
    if left and queue and before < budget.running:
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


def _decode_together(running: list[Request], cache: BasePrefixCache) -> tuple[list[Work], list[Request]]:
    """Schedule those that need only the slot of their latest sample, and return the others.

    Most work is of this kind, and a call to the cache for each would cost more than a GPU's step.
    """
    works, others = [], []
    for request in running:
        start, end, lease = request.scheduled, request.expected, request.lease
        if (
            lease
            and lease.ready
            and request.prompt_length <= start == lease.length == end - 1 < request.computable
        ):
            works.append(Work(request, lease, start, end, NOTHING, True, True))
        else:
            others.append(request)
    if works and not cache.allocate_next([work.lease for work in works]):
        return [], running.copy()
    for work in works:
        work.request.scheduled = work.end
        work.request.expected += 1
    return works, others


def _admissions(queue: Queue, running: list[Request], cache: BasePrefixCache) -> Iterator[Request]:
    """Waiting requests, best first, each moved to `running` only when it is asked for."""
    prefilling = [request for request in running if request.confirmed + 1 < len(request.tokens)]
    promised = sum(request.behind for request in prefilling)
    for request in queue.ranked(cache):
        if _follows(request, prefilling, cache):
            continue
        # A request that does not fit is not passed over, or a long one could wait for ever.
        if not _admit(request, promised + HEADROOM * len(running), cache):
            return
        queue.remove(request)
        running.append(request)
        prefilling.append(request)
        yield request
        promised += request.behind


def _follows(request: Request, prefilling: list[Request], cache: BasePrefixCache) -> bool:
    """Whether another request is about to publish the tokens that this one would compute next."""
    if not prefilling:
        return False
    reusable = request.reusable()
    cached = request.likely_cached = cache.probe(reusable)
    if (end := cached + MIN_SHARED) > len(reusable.token_ids):
        return False
    wanted = request.tokens[cached:end]
    alike = (other for other in prefilling if other.tokens[cached:end] == wanted)
    return any(cache.would_share(request.key(end), other.key(end)) for other in alike)


def _admit(request: Request, promised: int, cache: BasePrefixCache) -> bool:
    match = cache.match_prefix(MatchPrefixParams(request.reusable(), request, cow_mamba=True))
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


def _schedule(request: Request, count: int, decodes: bool) -> Work:
    assert request.lease
    start, end = request.scheduled, request.scheduled + count
    scoring = range(max(start, request.unscored.start), min(end, request.unscored.stop))
    work = Work(request, request.lease, start, end, scoring, end == request.expected, decodes)
    request.scheduled = end
    request.expected += work.samples
    return work


def _note_neighbourhood(request: Request) -> None:
    assert request.lease
    request.neighbourhood = request.lease.slots()[: request.confirmed].tobytes()
    request.placed = False
