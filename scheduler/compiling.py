"""The requests that wait for their grammars, before they join the queue."""

from collections.abc import Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import TYPE_CHECKING

from radixserve.scheduler.request import Request

if TYPE_CHECKING:
    from llguidance import LLMatcher

# With nothing else to do, the scheduler sleeps this long at most before it looks for messages again.
NAP_SECONDS = 0.005


class Compiling:
    def __init__(self) -> None:
        self._futures: dict[Request, Future[LLMatcher]] = {}

    def __len__(self) -> int:
        return len(self._futures)

    def __contains__(self, request: Request) -> bool:
        return request in self._futures

    def add(self, request: Request, future: "Future[LLMatcher]") -> None:
        self._futures[request] = future

    def remove(self, request: Request) -> None:
        if (future := self._futures.pop(request)) not in self._futures.values():
            future.cancel()

    def nap(self) -> None:
        wait(self._futures.values(), NAP_SECONDS, FIRST_COMPLETED)

    def done(self) -> Iterator[tuple[Request, BaseException | None]]:
        """Those that have their matcher now, and leave, and those that cannot, and stay to be removed."""
        for request, future in [pair for pair in self._futures.items() if pair[1].done()]:
            if not (error := future.exception()):
                request.follow(self._futures.pop(request).result().deep_copy())
            yield request, error
