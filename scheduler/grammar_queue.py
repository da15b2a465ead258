"""The requests that wait for their grammars to compile, before they join the waiting queue."""

from concurrent.futures import Future
from typing import Any

from radixserve.engine.grammars import Grammars
from radixserve.scheduler.messages import Output
from radixserve.scheduler.request import Request, failure


class GrammarQueue:
    def __init__(self, grammars: Grammars) -> None:
        self._grammars = grammars
        self._futures: dict[Request, Future[Any]] = {}  # Requests with the same grammar share a future.

    def __contains__(self, request: Request) -> bool:
        return request in self._futures

    def add(self, request: Request, grammar: str) -> None:
        self._futures[request] = self._grammars.compile(
            grammar, request.spec.id, request.output, shared=not request.retry
        )

    def remove(self, request: Request) -> None:
        future = self._futures.pop(request)
        if not future.done() and future not in self._futures.values():
            future.cancel()

    def ready(self) -> list[tuple[Request, Output | None]]:
        """The requests that need wait no longer. Each has got its matcher, or comes with its last Output."""
        return [(each, self._attach(each, future)) for each, future in self._futures.items() if future.done()]

    def _attach(self, request: Request, future: Future[Any]) -> Output | None:
        if refusal := future.exception():
            return request.refuse(f"The grammar does not compile: {refusal}")
        try:
            request.follow(future.result().deep_copy(), self._grammars)
        except Exception as error:
            return failure(request.spec.id, error)
        return None
