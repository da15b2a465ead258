"""The requests that wait, and the order in which they are admitted."""

from bisect import bisect_left

from radixserve.cache import BasePrefixCache
from radixserve.scheduler.request import Request

# A step of waiting is worth this many cached tokens, so newcomers pass a request only for a while.
AGEING = 16
# Only the oldest are ranked, so that a step costs the same however long the queue is.
LOOKAHEAD = 256


class Queue:
    def __init__(self, policy: str) -> None:
        self._by_prefix = policy == "lpm"
        self._waiting: list[Request] = []  # oldest first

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

    def ranked(self, cache: BasePrefixCache) -> list[tuple[Request, int]]:
        """Requests, best first, each with the length of its cached prefix."""
        found = [(request, cache.probe(request.reusable())) for request in self._waiting[:LOOKAHEAD]]
        if self._by_prefix:
            found.sort(key=lambda pair: AGEING * pair[0].arrival - pair[1])
        return found
