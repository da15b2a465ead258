"""The requests that wait for their grammars, before they join the queue."""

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
        future = self._futures.pop(request)
        if not future.done() and future not in self._futures.values():
            future.cancel()

    def nap(self) -> None:
        wait(self._futures.values(), NAP_SECONDS, FIRST_COMPLETED)

    def done(self) -> list[tuple[Request, "Future[LLMatcher]"]]:
        return [pair for pair in self._futures.items() if pair[1].done()]
