"""Decides which waiting requests start to run. Each asks the cache for its hit as it starts."""

from collections.abc import Iterator

from radixserve.cache import Lookup, MatchPrefixParams
from radixserve.cache.protocol import SchedulerCache
from radixserve.scheduler.queue import MIN_SHARED, Queue
from radixserve.scheduler.request import Request
from radixserve.scheduler.stats import Stats

# Slots left for each running request to grow into, so that admitting one request does not preempt another.
HEADROOM = 16
STEPS_IN_FLIGHT = 2


def admissions(
    queue: Queue, running: list[Request], cache: SchedulerCache, prefill_tokens: int, stats: Stats
) -> Iterator[Request]:
    """Yield waiting requests, best first. Each moves to `running` only when the caller asks for it."""
    prefilling = [request for request in running if request.num_computed_tokens + 1 < len(request.tokens)]
    promised = sum(
        request.num_pending_tokens for request in prefilling
    )  # slots that admitted prompts will still need
    for request in queue.ranked():
        if _should_wait_for_prefix(request, prefilling, queue, cache):
            continue
        key, lookup, headroom = request.reusable(), request.lookup, HEADROOM * len(running)
        if tiers_answered := cache.look_up(key, lookup):
            hit = cache.match_prefix(MatchPrefixParams(key, request, cow_mamba=True)).length
            needed = len(request.tokens) - hit + promised + headroom
            # No request passes one that does not fit, or a long prompt could wait for ever.
            if not cache.has_room(request, needed, STEPS_IN_FLIGHT * prefill_tokens + headroom):
                return cache.release(request)
        if not tiers_answered or cache.fetch(request, key, lookup):
            # While the request waits for a tier, the requests behind it must leave its room free.
            promised += len(request.tokens) - (lookup.length if lookup.spent else lookup.start)
            continue
        first_time = request.num_cached_tokens is None
        request.resume_at(hit)
        if first_time and not request.decoding:  # A paused stream that comes back has been counted already.
            stats.admit(request, lookup)
        request.lookup = Lookup()
        queue.remove(request)
        running.append(request)
        prefilling.append(request)
        yield request
        promised += request.num_pending_tokens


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
