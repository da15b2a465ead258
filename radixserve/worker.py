"""A thread that runs functions one at a time, on behalf of any other thread."""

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
        del call  # While we wait for the next call, this one would keep the Worker's owner alive.


def _stop(calls: Calls, thread: threading.Thread) -> None:
    calls.put(None)
    if thread is not threading.current_thread():
        thread.join()


class Worker:
    """Like a ThreadPoolExecutor of one thread, but safe against Ctrl-C.

    A KeyboardInterrupt may be raised anywhere in `run`. That can leave a Future's lock held, but cannot
    harm a SimpleQueue. The thread ends when the Worker is garbage-collected.
    """

    def __init__(self) -> None:
        self._calls: Calls = SimpleQueue()
        thread = threading.Thread(target=_serve, args=[self._calls], name="radixserve", daemon=True)
        thread.start()
        weakref.finalize(self, _stop, self._calls, thread)

    def run(self, function: Callable[[], T]) -> T:
        """Call `function` on the worker's thread, and return its result or raise its exception."""
        reply: SimpleQueue[Any] = SimpleQueue()
        self._calls.put((function, reply))
        if isinstance(result := reply.get(), BaseException):
            raise result
        return cast(T, result)
