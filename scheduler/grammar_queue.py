"""The requests that wait for their grammars to compile, before they join the waiting queue."""

from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import Any

from radixserve.engine.grammars import Grammars
from radixserve.scheduler.messages import Output
from radixserve.scheduler.request import Request, failure

# With nothing else to do, the scheduler sleeps this long at most before it looks for messages again.
NAP_SECONDS = 0.005


class GrammarQueue:
    def __init__(self, grammars: Grammars) -> None:
        self._grammars = grammars
        self._futures: dict[Request, Future[Any]] = {}  # Requests with the same grammar share a future.

    def __len__(self) -> int:
        return len(self._futures)

    def __contains__(self, request: Request) -> bool:
        return request in self._futures

    def add(self, request: Request, grammar: str) -> None:
        self._futures[request] = self._grammars.compile(grammar, request.spec.id, shared=not request.retry)

    def remove(self, request: Request) -> None:
        future = self._futures.pop(request)
        if not future.done() and future not in self._futures.values():
            future.cancel()

    def ready(self, nap: bool) -> list[tuple[Request, Output | None]]:
        """The requests that need wait no longer. Each has got its matcher, or comes with its last Output."""
        if nap and self._futures:
            wait(self._futures.values(), NAP_SECONDS, FIRST_COMPLETED)
        return [(each, self._attach(each, future)) for each, future in self._futures.items() if future.done()]

    def _attach(self, request: Request, future: Future[Any]) -> Output | None:
        if refusal := future.exception():
            return request.refuse(f"The grammar does not compile: {refusal}")
        try:
            request.follow(future.result().deep_copy(), self._grammars.eos_ids)
        except Exception as error:
            return failure(request.spec.id, error)
        return None
