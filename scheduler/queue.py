"""The requests that wait, and the order in which they are admitted."""

from bisect import bisect_left
from collections.abc import Iterator
from itertools import filterfalse, islice

from radixserve.cache import BasePrefixCache
from radixserve.prefix import common_tokens
from radixserve.scheduler.request import Request

# A step of waiting is worth this many cached tokens, so newcomers pass a request only for a while.
AGEING = 16
# Only the oldest are ranked, so that a step costs the same however long the queue is.
LOOKAHEAD = 256
# Each ranking asks the cache about newcomers, and again about this many others, in turn.
REFRESHED = 8
# Sharing fewer tokens than this saves less than the step spent waiting for them.
MIN_SHARED = 8


class Queue:
    def __init__(self, policy: str) -> None:
        self._by_prefix = policy == "lpm"
        self._waiting: list[Request] = []  # oldest first
        self._turns: dict[Request, None] = {}  # those that the cache was asked about, longest ago first

    def __len__(self) -> int:
        return len(self._waiting)

    def add(self, request: Request) -> None:
        self._waiting.append(request)

    def put_back(self, request: Request) -> None:
        """A preempted request goes before all that came with it or later."""
        place = bisect_left(self._waiting, request.arrival, key=lambda other: other.arrival)
        self._waiting.insert(place, request)

    def remove(self, request: Request) -> None:
        self._waiting.remove(request)
        self._turns.pop(request, None)

    def branches(self, request: Request) -> Iterator[int]:
        """Where waiting requests part from a running one, past the tokens that it has scheduled."""
        end = max(request.scheduled + 1, request.resumed + MIN_SHARED)
        sample, tokens = request.tokens[end - MIN_SHARED : end], request.tokens.tobytes()
        for other in self._waiting[:LOOKAHEAD]:
            if (
                other.tokens[end - MIN_SHARED : end] == sample
                and other.spec.namespace == request.spec.namespace
            ):
                yield common_tokens(bytes(other.reusable()), tokens)

    def ranked(self, cache: BasePrefixCache) -> list[Request]:
        """Requests, best first."""
        oldest = self._waiting[:LOOKAHEAD]
        if not self._by_prefix or len(oldest) == 1:
            return oldest
        for request in [*islice(self._turns, REFRESHED), *filterfalse(self._turns.__contains__, oldest)]:
            request.likely_cached = cache.probe(request.reusable())
            self._turns[request] = self._turns.pop(request, None)
        return sorted(oldest, key=lambda request: AGEING * request.arrival - request.likely_cached)
