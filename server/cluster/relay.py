"""Passes a request to one replica, and its reply back."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator

import aiohttp
from fastapi import Response
from msgspec import json
from starlette.types import Message, Receive, Scope, Send

from radixserve.server.api import anthropic
from radixserve.server.api.transport import error_json
from radixserve.server.cluster.fleet import Fleet, Member, ReplicaLost
from radixserve.server.cluster.router import Prompt

ATTEMPTS = 2  # If it is the request that kills replicas, it must not get to all of them.
REPLICA_HEADER = b"x-radixserve-replica"
OWN_HEADERS = (b"connection", b"date", b"server", b"transfer-encoding")  # of each connection
EVENT_END = b"\n\n"


class _Full(Exception):
    def __init__(self, spare: Member) -> None:
        self.spare = spare


class Relay(Response):
    """Until the client has been sent something, a lost or full replica's request goes to another.

    One that is not `computed` leaves nothing in the cache, so the router does not note its prompt.
    """

    def __init__(self, fleet: Fleet, body: bytes, prompt: Prompt, computed: bool) -> None:
        super().__init__()
        self._fleet, self._body, self._prompt, self._computed = fleet, body, prompt, computed
        self._events = 0  # sent
        self._passed_on = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        left = asyncio.create_task(_leaving(receive))
        relaying = asyncio.create_task(self._relay(scope, send))
        left.add_done_callback(lambda _: relaying.cancel())
        try:
            await asyncio.wait([relaying])
        finally:
            left.cancel()
        if not relaying.cancelled():
            relaying.result()

    async def _relay(self, scope: Scope, send: Send) -> None:
        router, attempts, spare = self._fleet.router, 0, None
        while True:
            member, spare = spare or self._fleet.choose(self._prompt), None
            router.begin(member.number, self._prompt if self._computed else Prompt())
            try:
                last = await self._attempt(member, scope, send)
                break
            except _Full as full:
                spare = full.spare
            except ReplicaLost as error:
                if self._events:
                    last = _failure(scope["path"], error, self._events)
                    break
                if (attempts := attempts + error.reached) == ATTEMPTS:
                    raise
            finally:
                router.end(member.number)
        await send({"type": "http.response.body", "body": last})

    async def _attempt(self, member: Member, scope: Scope, send: Send) -> bytes:
        """Gives the last bytes to send."""
        target = b"?".join(filter(None, [scope["raw_path"], scope["query_string"]])).decode("latin-1")
        async with self._fleet.call(member, scope["method"], target, self._body) as reply:
            if reply.status == 429 and not self._passed_on:
                self._passed_on = True
                if spare := self._fleet.instead_of(member, self._prompt):
                    raise _Full(spare)
            if reply.content_type != "text/event-stream":
                content: bytes = await reply.read()
            else:
                async with contextlib.aclosing(_whole_events(reply)) as pieces:
                    async for events in pieces:
                        if not self._events:
                            await send(_head(reply, member))
                        self._events += events.count(EVENT_END)
                        await send({"type": "http.response.body", "body": events, "more_body": True})
                content = b""
        if not self._events:
            await send(_head(reply, member))
        return content


async def _leaving(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


def _head(reply: aiohttp.ClientResponse, member: Member) -> Message:
    headers = [(name.lower(), value) for name, value in reply.raw_headers if name.lower() not in OWN_HEADERS]
    own = member.report.url.encode()  # A redirect must lead back to the gateway.
    headers = [(name, value.removeprefix(own)) for name, value in headers]
    headers.append((REPLICA_HEADER, b"%d" % member.number))
    return {"type": "http.response.start", "status": reply.status, "headers": headers}


async def _whole_events(reply: aiohttp.ClientResponse) -> AsyncGenerator[bytes]:
    """An error could not be read behind half an event."""
    pending = bytearray()
    async for chunk in reply.content.iter_any():
        searched = max(len(pending) - 1, 0)
        pending += chunk
        if (found := pending.rfind(EVENT_END, searched)) >= 0:
            yield bytes(pending[: found + len(EVENT_END)])
            del pending[: found + len(EVENT_END)]


def _failure(path: str, error: Exception, sent: int) -> bytes:
    """The end of a stream, as the protocol's own Writer would have put it."""
    event = error_json(error)
    if path == anthropic.PATH:
        event = anthropic.error_json(error)
    elif path == "/v1/responses":
        event = {**event["error"], **event, "type": "error", "sequence_number": sent}
    else:
        return b"data: %b\n\ndata: [DONE]\n\n" % json.encode(event)
    return b"event: error\ndata: %b\n\n" % json.encode(event)
