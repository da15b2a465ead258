"""Reads each request's body, within limits, for the function that answers it."""

import asyncio
import contextlib
import inspect
from collections.abc import Callable, Coroutine
from typing import Any

from fastapi import HTTPException, Request, Response
from fastapi.routing import APIRoute

from radixserve.server.api.bodies import Fields
from radixserve.server.link import Overloaded

MAX_BODY_BYTES = 32 << 20
MAX_BODY_SECONDS = 300
# Parsing holds the GIL, for a time that goes with the number of values. These count within strings too.
MAX_BRACKETS, MAX_COMMAS = 2**20, 2**22 + 2**20
SMALL_BODY_BYTES = 1 << 18  # A larger one is parsed in a thread.
MAX_WAITING_BYTES = 256 << 20  # of such bodies
HUGE_BODY_BYTES = 2 << 20  # Tokenizing takes a hundred times a text's size, so larger ones take turns.

BODY_READ = "radixserve.body_read"  # a key of the request's scope


class LargeBodies:
    def __init__(self) -> None:
        self.waiting_bytes = 0
        self.turn = asyncio.Lock()


class Route(APIRoute):
    """Its function takes a `body` of Fields, or nothing. FastAPI describes that, but would read any size."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        parameter = inspect.signature(self.endpoint).parameters.get("body")
        if not parameter:
            return super().get_route_handler()
        kind: type[Fields] = parameter.annotation
        answer: Callable[[Fields], Coroutine[Any, Any, Response]] = self.endpoint

        async def handle(request: Request) -> Response:
            large: LargeBodies = request.app.state.large_bodies
            body, counted = bytearray(), 0
            _check_size(int(request.headers.get("content-length", 0)))
            try:
                async with asyncio.timeout(MAX_BODY_SECONDS) as deadline:
                    async for chunk in request.stream():
                        body += chunk
                        if len(body) > SMALL_BODY_BYTES:
                            large.waiting_bytes += len(body) - counted
                            _check_size(counted := len(body), large.waiting_bytes)
                request.scope[BODY_READ] = True
                if not counted:
                    return await answer(kind.parse(body))
                async with large.turn if counted > HUGE_BODY_BYTES else contextlib.nullcontext():
                    return await answer(await asyncio.to_thread(_parse_large, kind, body))
            except TimeoutError:
                if deadline.expired():
                    raise HTTPException(408, f"The body took over {MAX_BODY_SECONDS} seconds.") from None
                raise
            finally:
                large.waiting_bytes -= counted

        return handle


def _check_size(size: int, waiting_bytes: int = 0) -> None:
    if size > MAX_BODY_BYTES:
        raise HTTPException(413, f"The body is over {MAX_BODY_BYTES >> 20} MiB. Split the request.")
    if waiting_bytes > MAX_WAITING_BYTES:
        raise Overloaded(f"Over {MAX_WAITING_BYTES >> 20} MiB of bodies wait to be read. Try again shortly.")


def _parse_large(kind: type[Fields], body: bytearray) -> Fields:
    if sum(map(body.count, b"[{:")) > MAX_BRACKETS or body.count(b",") > MAX_COMMAS:
        raise HTTPException(
            413,
            f"The body has over {MAX_BRACKETS:,} opening brackets and colons, or over {MAX_COMMAS:,} commas. "
            "Split the request.",
        )
    return kind.parse(body)
