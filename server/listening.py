"""The HTTP server: its socket, and how it ends."""

import asyncio
import contextlib
import gc
import logging
import resource
import signal
import socket
import sys
import time
from collections.abc import Callable, Coroutine, Iterator
from types import FrameType
from typing import Any

import uvicorn
from starlette.types import ASGIApp

from radixserve.errors import load_errors
from radixserve.server.heap import keep_trimmed
from radixserve.server.options import ServerOptions

log = logging.getLogger(__name__)

BACKLOG = 4096
# Longer than clients keep an idle connection, so that we never close one that they are about to use.
KEEP_ALIVE_SECONDS = 75
DEAF_SECONDS = 600  # A client that takes nothing of its answer for so long is dropped.
LAST_WORDS_SECONDS = 1  # for clients to read why they were cut off

READY = """\
Ready in %.1f s at %s. Try:

curl %s/v1/chat/completions -H 'Content-Type: application/json' \\%s
  -d '{"messages": [{"role": "user", "content": "Why is the sky blue?"}], "max_tokens": 100}'
"""
KEY_HEADER = '\n  -H "Authorization: Bearer $RADIXSERVE_API_KEY" \\'


class Listener:
    """It holds the port from before the model loads. Nothing can connect until `run`."""

    def __init__(self, options: ServerOptions, bound: socket.socket) -> None:
        self._options, self._socket, self._started = options, bound, time.monotonic()

    def run(
        self, app: ASGIApp, beside: Callable[[], Coroutine[Any, Any, None]], cut: Callable[[str], None]
    ) -> None:
        """Serve until a signal comes, or until what runs `beside` raises.

        `cut` is called with the reason when open requests are out of time, and should fail them.
        """
        config = configure(app)
        gc.freeze()
        with _port_errors(self._options):
            _reuse(self._socket)
            self._socket.listen(BACKLOG)
        url = url_of(self._socket)
        log.info(READY, time.monotonic() - self._started, url, url, KEY_HEADER * bool(self._options.key))
        _Server(config, beside, cut, self._options.drain_timeout).run([self._socket])


@contextlib.contextmanager
def listening(options: ServerOptions) -> Iterator[Listener]:
    # uvicorn raises a signal again once it has shut down. Exiting this way runs our clean-up.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    with new_socket(options.host) as bound:
        with _port_errors(options):
            try:
                bound.bind((options.host, options.port))  # With SO_REUSEADDR, so could another as we load.
            except OSError:
                _reuse(bound)  # for the closed connections of a run before
                bound.bind((options.host, options.port))
        yield Listener(options, bound)


@contextlib.contextmanager
def new_socket(host: str) -> Iterator[socket.socket]:
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))  # The usual 1,024 are too few.
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    # Naming the protocol makes asyncio turn off Nagle's delay on each connection.
    with socket.socket(family, proto=socket.IPPROTO_TCP) as bound:
        bound.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, DEAF_SECONDS * 1000)
        yield bound


def url_of(bound: socket.socket) -> str:
    host, port = bound.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def configure(app: ASGIApp) -> uvicorn.Config:
    keep_trimmed()
    return uvicorn.Config(
        app,
        loop="asyncio",
        ws="none",
        lifespan="off",
        log_level="warning",
        backlog=BACKLOG,
        timeout_keep_alive=KEEP_ALIVE_SECONDS,
    )


def _reuse(bound: socket.socket) -> None:
    bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)


def _port_errors(options: ServerOptions) -> contextlib.AbstractContextManager[None]:
    return load_errors(f"Cannot listen on {options.host}:{options.port}")


class _Server(uvicorn.Server):
    def __init__(
        self,
        config: uvicorn.Config,
        beside: Callable[[], Coroutine[Any, Any, None]],
        cut: Callable[[str], None],
        drain_seconds: float,
    ) -> None:
        super().__init__(config)
        self._beside, self._cut, self._drain_seconds = beside, cut, drain_seconds

    async def serve(self, sockets: list[socket.socket] | None = None) -> None:
        beside = asyncio.create_task(self._beside())
        beside.add_done_callback(lambda _: self._hurry())
        await super().serve(sockets)
        if beside.done():
            beside.result()

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        super().handle_exit(sig, frame)
        self.force_exit = False  # That would cancel the requests, each with a traceback.
        if sig == signal.SIGINT:
            self._hurry()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        deadline = asyncio.create_task(self._enforce_deadline())
        await super().shutdown(sockets)
        deadline.cancel()

    def _hurry(self) -> None:
        self.should_exit, self._drain_seconds = True, 0

    async def _enforce_deadline(self) -> None:
        began = time.monotonic()
        while time.monotonic() - began < self._drain_seconds:
            await asyncio.sleep(0.1)
        self._cut("The server is shutting down.")
        await asyncio.sleep(LAST_WORDS_SECONDS)
        for connection in list(self.server_state.connections):
            connection.transport.abort()
