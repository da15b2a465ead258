"""One thread that runs functions in turn."""

import threading
import weakref
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any, TypeVar, cast

T = TypeVar("T")
Calls = SimpleQueue[tuple[Callable[[], Any], SimpleQueue[Any]] | None]


def _serve(calls: Calls) -> None:
    while call := calls.get():
        try:
            call[1].put(call[0]())
        except BaseException as error:
            call[1].put(error)
        del call  # or it would keep the worker's owner alive


def _stop(calls: Calls, thread: threading.Thread) -> None:
    calls.put(None)
    if thread is not threading.current_thread():
        thread.join()


class Worker:
    """Ctrl-C may land anywhere in `run`. That would break a Future's lock, but not a SimpleQueue."""

    def __init__(self) -> None:
        self._calls: Calls = SimpleQueue()
        thread = threading.Thread(target=_serve, args=[self._calls], name="radixserve", daemon=True)
        thread.start()
        weakref.finalize(self, _stop, self._calls, thread)

    def run(self, function: Callable[[], T]) -> T:
        reply: SimpleQueue[Any] = SimpleQueue()
        self._calls.put((function, reply))
        if isinstance(result := reply.get(), BaseException):
            raise result
        return cast(T, result)
