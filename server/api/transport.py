"""Sends replies, whole or streamed, and aborts generation when the client disconnects."""

import asyncio
import contextlib
import logging
import uuid
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, AsyncIterator, Coroutine, Iterable
from typing import Any

from fastapi import Response
from msgspec import json
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from radixserve.errors import RequestError, RequestFailed
from radixserve.server.link import Overloaded, SchedulerGone, with_scores
from radixserve.server.text.completion import Completion, join_parts

log = logging.getLogger(__name__)

Json = dict[str, Any]

# The HTTP status of each exception that is expected. Any other is a bug, and gets 500.
STATUSES = {RequestError: 400, ClientDisconnect: 400, Overloaded: 429, RequestFailed: 500, SchedulerGone: 503}


def json_response(content: Any, status: int = 200) -> Response:
    return Response(json.encode(content), status, media_type="application/json")


def new_id(prefix: str) -> str:
    return prefix + uuid.uuid4().hex


async def until_disconnect(receive: Receive, work: Coroutine[Any, Any, None]) -> None:
    """Run `work`, and cancel it if the client disconnects first."""

    async def wait_for_disconnect() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass

    disconnect, working = asyncio.create_task(wait_for_disconnect()), asyncio.create_task(work)
    disconnect.add_done_callback(lambda _: working.cancel())
    try:
        await asyncio.wait([working])
    finally:
        disconnect.cancel()  # Its callback also cancels the work, if that is still running.
    if not working.cancelled():
        working.result()


def status_and_message(error: Exception) -> tuple[int, str]:
    if isinstance(error, HTTPException):
        return error.status_code, error.detail
    for kind, status in STATUSES.items():
        if isinstance(error, kind):
            return status, str(error)
    return 500, f"The request failed with a {type(error).__name__}. The server's log tells more."


def error_json(error: Exception) -> Json:
    """Return the body of an error in OpenAI's format."""
    status, message = status_and_message(error)
    param, code = (error.param, error.code) if isinstance(error, RequestError) else (None, None)
    code = {401: "invalid_api_key", 429: "rate_limit_exceeded"}.get(status, code)
    kind = "invalid_request_error" if status < 500 else "server_error"
    return {"error": {"message": message, "type": kind, "param": param, "code": code}}


def encode_event(event: Json, named: bool) -> bytes:
    """Encode a server-sent event. A named event takes its name from its "type" field."""
    data = b"data: %b\n\n" % json.encode(event)
    return b"event: %b\n%b" % (event["type"].encode(), data) if named else data


class Writer(ABC):
    """Formats the output of one HTTP request as a protocol's JSON. Each protocol has a subclass."""

    # With named events, each server-sent event is named after its "type" field. Without them, events have no
    # name, and the stream ends with [DONE].
    named_events = False

    def __init__(self, stream: bool) -> None:
        self.stream = stream
        self.output_tokens = self.reasoning_tokens = 0

    def count(self, part: Completion) -> None:
        """Add a part's tokens to the usage. A subclass calls this once for each part that it writes."""
        self.output_tokens += len(part.token_ids)
        self.reasoning_tokens += part.reasoning_tokens

    @abstractmethod
    def whole(self, answers: list[Completion]) -> Any:
        """Return the body of a reply that is not streamed."""

    @abstractmethod
    def events(self, part: Completion) -> Iterable[Json]:
        """Return the stream's events for one new part of an answer."""

    def closing(self) -> list[Json]:
        """Return the events that end the stream, once every answer has finished."""
        return []

    def failure(self, error: Exception) -> Json:
        """Return the event that ends the stream if generation fails."""
        return error_json(error)


def _logprob_count(parts: list[Completion]) -> int:
    return sum(len(part.logprobs) for part in parts if part.logprobs)


class AnswerResponse(Response):
    """A response that drives generation while it is sent, as one JSON body or as server-sent events.

    `may_be_refused` says that the scheduler can still reject the request. A stream then holds back its
    headers until the first token, so that the error gets its proper HTTP status.
    """

    def __init__(self, writer: Writer, parts: AsyncGenerator[list[Completion]], may_be_refused: bool) -> None:
        super().__init__()
        self._writer, self._parts, self._may_be_refused = writer, parts, may_be_refused

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await until_disconnect(receive, self._answer(scope, receive, send))

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with contextlib.aclosing(self._parts):
            await anext(self._parts)  # This submits the requests, and raises if the queue is full.
            if not self._writer.stream:
                parts = [part async for parts in self._parts for part in parts]
                whole = await with_scores(_logprob_count(parts), self._whole, parts)
                return await whole(scope, receive, send)
            first = await anext(self._parts) if self._may_be_refused else []
            headers = [
                (b"content-type", b"text/event-stream; charset=utf-8"),
                (b"cache-control", b"no-cache"),
            ]
            await send({"type": "http.response.start", "status": 200, "headers": headers})
            async for body in self._events(first):
                if body:
                    await send({"type": "http.response.body", "body": body, "more_body": True})
            await send(
                {"type": "http.response.body", "body": b"data: [DONE]\n\n" * (not self._writer.named_events)}
            )

    def _whole(self, parts: list[Completion]) -> Response:
        return json_response(self._writer.whole(join_parts(parts)))

    def _encode_parts(self, parts: list[Completion]) -> bytes:
        return self._encode(event for part in parts for event in self._writer.events(part))

    def _encode(self, events: Iterable[Json]) -> bytes:
        return b"".join(encode_event(event, self._writer.named_events) for event in events)

    async def _events(self, first: list[Completion]) -> AsyncIterator[bytes]:
        """Yield the stream's bytes.

        Events that are ready together go out in one write, because a write costs more than making an event.
        """
        try:
            yield await with_scores(_logprob_count(first), self._encode_parts, first)
            async for parts in self._parts:
                yield await with_scores(_logprob_count(parts), self._encode_parts, parts)
            yield self._encode(self._writer.closing())
        except Exception as error:
            if not isinstance(error, (HTTPException, *STATUSES)):
                log.error("A request failed.", exc_info=error)
            yield self._encode([self._writer.failure(error)])
