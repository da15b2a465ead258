"""Decides which tokens a step computes. It needs requests and a cache, and no model."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from msgspec import Struct

from radixserve.cache import BasePrefixCache, Lease, Lookup, MatchPrefixParams, RadixKey
from radixserve.scheduler.pace import Pace
from radixserve.scheduler.queue import MIN_SHARED, Queue
from radixserve.scheduler.request import Request

# Slots left for each running request to grow into, so that admitting one does not preempt another.
HEADROOM = 16
STEPS_IN_FLIGHT = 2
NOTHING = range(0)


@dataclass(frozen=True)
class Budget:
    prefill_tokens: int  # a step; requests that are one token behind ride free
    running: int
    pace: Pace | None = None  # cuts prompts shorter still, beside a stream


class Work(Struct, gc=False):
    """Tokens [start, end) of a request, which may have been preempted or ended by the time they are done."""

    request: Request
    lease: Lease
    start: int
    end: int
    scoring: range  # positions whose logits score the prompt
    samples: bool
    decodes: bool  # whether it is just the request's latest sample
    saves: Sequence[tuple[int, int]] = ()  # states to save: after how many tokens, and where
    row: int = 0  # the output row of its sample, which follows those of `scoring`


def plan_batch(queue: Queue, running: list[Request], cache: BasePrefixCache, budget: Budget) -> list[Work]:
    """Let running requests catch up, oldest first, and admit waiting ones with what is left."""
    works, others = _decode_together(running, cache)
    left, before = budget.prefill_tokens, len(running)
    pace = budget.pace if (others or queue) and any(work.request.spec.stream for work in works) else None
    if pace:
        pace.begin(pace.effort(len(works), sum(work.start for work in works)))

    def catch_up(request: Request) -> int:
        """Returns how much of the budget it took."""
        decoding = request.behind == 1 and request.scheduled >= request.prompt_length
        count = 1 if decoding else min(request.behind, left)
        if not (count and request.lease and request.lease.ready):
            return 0
        spent = 0 if decoding else count
        if pace and spent and (count := pace.take(count, request.scheduled)) < spent:
            spent = left
        if not count:
            return spent
        while not cache.allocate(request, request.scheduled + count):
            if _preempt(works, queue, running, cache) is request:
                return 0
        works.append(_schedule(request, count, decoding, queue, cache))
        return spent

    for request in others:
        left -= catch_up(request)
    if left and queue and len(running) == before < budget.running:
        for request in _admissions(queue, running, cache, budget):
            left -= catch_up(request)
            if not left or len(running) == budget.running:
                break
    return works


def publish(request: Request, cache: BasePrefixCache) -> None:
    cache.publish(request, request.key(request.confirmed))
    _note_neighbourhood(request)
    while request.pins and request.pins[-1][0] <= request.confirmed:
        length, seconds = request.pins.pop()
        # A place that the match passed may have no state or window. Where the match ended has.
        if length < request.resumed and cache.probe(request.key(length)) < length:
            length = request.resumed
        request.refused_pins += not cache.pin(request.key(length), seconds)


def retire(request: Request, running: list[Request], cache: BasePrefixCache) -> None:
    """Take a request out of the batch. Its work goes into the cache, not away.

    So does that of a step in flight, since any step that reads it comes later.
    """
    request.confirmed = request.scheduled
    publish(request, cache)
    cache.release(request)
    running.remove(request)


def forget(request: Request, cache: BasePrefixCache) -> None:
    """Drop the prefix of a request whose numbers went bad, since any part of it may be the cause.

    What others are using stays. If that is bad, they will drop it in turn.
    """
    held = range(1, len(request.tokens) + 1)
    bisect_left(held, True, key=lambda length: cache.drop(request.key(length)))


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


def _admissions(
    queue: Queue, running: list[Request], cache: BasePrefixCache, budget: Budget
) -> Iterator[Request]:
    """Waiting requests, best first, each moved to `running` only when it is asked for."""
    prefilling = [request for request in running if request.confirmed + 1 < len(request.tokens)]
    promised = sum(request.behind for request in prefilling)
    for request in queue.ranked(cache):
        if _follows(request, prefilling, cache):
            continue
        key, lookup, headroom = request.reusable(), request.lookup, HEADROOM * len(running)
        if may_start := cache.look_up(key, lookup):
            length = cache.match_prefix(MatchPrefixParams(key, request, cow_mamba=True)).length
            needed = len(request.tokens) - length + promised + headroom
            # A request that does not fit is not passed over, or a long one could wait for ever.
            if not cache.has_room(request, needed, STEPS_IN_FLIGHT * budget.prefill_tokens + headroom):
                return cache.release(request)
        if not may_start or cache.fetch(request, key, lookup):  # It waits for the tier, and keeps its room.
            promised += len(request.tokens) - (lookup.length if lookup.spent else lookup.start)
            continue
        _start(request, length)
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
    for other in prefilling:
        # What it has published and this one could not resume at, waiting will not bring.
        end = max(cached + MIN_SHARED, other.confirmed + 1)
        last = slice(end - MIN_SHARED, end)
        alike = end <= len(reusable.token_ids) and other.tokens[last] == request.tokens[last]
        if alike and cache.would_share(request.key(end), other.key(end)):
            return True
    return False


def _start(request: Request, length: int) -> None:
    request.resume_at(length)
    if request.cached_tokens is None:
        request.cached_tokens = cached = min(length, len(request.spec.prompt))
        loaded = request.lookup.loaded
        request.loaded = request.lookup.tier, len(range(loaded.start, min(loaded.stop, cached)))
    request.lookup = Lookup()
    _note_neighbourhood(request)


def _preempt(works: list[Work], queue: Queue, running: list[Request], cache: BasePrefixCache) -> Request:
    """Send the newest request back to the queue, and take it out of this step."""
    victim = running[-1]
    for work in [work for work in works if work.request is victim]:
        works.remove(work)
        victim.scheduled = work.start
    retire(victim, running, cache)
    queue.put_back(victim)
    return victim


def _schedule(request: Request, count: int, decodes: bool, queue: Queue, cache: BasePrefixCache) -> Work:
    assert request.lease
    start, end = request.scheduled, request.scheduled + count
    scoring = range(max(start, request.unscored.start), min(end, request.unscored.stop))
    work = Work(request, request.lease, start, end, scoring, end == request.expected, decodes)
    if not decodes:
        # The last token is always computed again, so a prompt that is sent again resumes just before it.
        returns = [*request.spec.boundaries, request.spec.score_from, request.prompt_length - 1]
        key = RadixKey(request.tokens, request.spec.namespace)
        work.saves = cache.mark(
            request, key, range(start, end), returns, queue.branches(request), request.spec.pins
        )
    request.scheduled = end
    request.expected += work.samples
    return work


def _note_neighbourhood(request: Request) -> None:
    assert request.lease
    request.neighbourhood = request.lease.slots()[: request.confirmed].tobytes()
    request.placed = False
