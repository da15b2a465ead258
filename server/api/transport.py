"""Reads bodies and sends replies, stopping the work when the client leaves."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, AsyncIterator

from fastapi import HTTPException, Request, Response
from msgspec import json
from starlette.types import Receive, Scope, Send

from radixserve.server.api.replies import Json, Writer, error_json
from radixserve.server.link import SchedulerGone
from radixserve.server.text.completion import Completion

MAX_BODY_BYTES = 32 << 20


def json_response(content: Json, status: int = 200) -> Response:
    return Response(json.encode(content), status, media_type="application/json")


async def read_body(request: Request) -> bytes:
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > MAX_BODY_BYTES:
            raise HTTPException(413, f"The body is over {MAX_BODY_BYTES >> 20} MiB. Split the request.")
    return bytes(body)


class AnswerResponse(Response):
    """Generates while it sends, whole or as server-sent events."""

    def __init__(self, writer: Writer, parts: AsyncGenerator[list[Completion]], stream: bool) -> None:
        super().__init__()
        self._writer, self._parts, self._stream = writer, parts, stream

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # The body has been read, so the only message left to receive is the client's leaving.
        left = asyncio.ensure_future(receive())
        answering = asyncio.create_task(self._answer(scope, receive, send))
        left.add_done_callback(lambda _: answering.cancel())
        try:
            await asyncio.wait([answering])
        finally:
            left.cancel()  # which cancels the answer too, if it is still going
        if not answering.cancelled():
            answering.result()

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with contextlib.aclosing(self._parts):
            if not self._stream:
                return await json_response(await self._writer.whole(self._parts))(scope, receive, send)
            headers = [
                (b"content-type", b"text/event-stream; charset=utf-8"),
                (b"cache-control", b"no-cache"),
            ]
            await send({"type": "http.response.start", "status": 200, "headers": headers})
            async for events in self._events():
                body = b"".join([b"data: %b\n\n" % event for event in events])
                await send({"type": "http.response.body", "body": body, "more_body": True})
            await send({"type": "http.response.body"})

    async def _events(self) -> AsyncIterator[list[bytes]]:
        """Those that are ready together go in one write, which costs more than making an event."""
        try:
            async for chunks in self._writer.chunks(self._parts):
                yield [json.encode(chunk) for chunk in chunks]
        except SchedulerGone as error:
            yield [json.encode(error_json(str(error), 503))]
        yield [b"[DONE]"]
