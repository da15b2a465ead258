"""The one endpoint. It answers for all replicas what concerns them all, and relays the rest."""

import asyncio
import time
from collections import Counter
from typing import Any, Self

from fastapi import FastAPI, Request, Response
from msgspec import json
from starlette.exceptions import HTTPException

from radixserve.server.api.bodies import Fields
from radixserve.server.api.insight.metrics import CONTENT_TYPE
from radixserve.server.api.refusal import Refusal
from radixserve.server.api.routing import LargeBodies, Route
from radixserve.server.api.transport import STATUSES, json_response, status_and_message
from radixserve.server.cluster import merging
from radixserve.server.cluster.fleet import NONE_UP, SILENT_SECONDS, Fleet, Member, ReplicaLost
from radixserve.server.cluster.prompts import read_prompt
from radixserve.server.cluster.relay import Relay
from radixserve.server.cluster.router import Prompt
from radixserve.server.link import SchedulerGone
from radixserve.server.options import ServerOptions

GENERATING = ("/v1/completions", "/v1/chat/completions", "/v1/responses", "/v1/messages", "/generate")
METHODS = ["GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS"]


class Unread(Fields):
    """A body that is for a replica to judge."""

    content: bytes
    prompt: Any

    @classmethod
    def parse(cls, body: bytearray) -> Self:
        content = bytes(body)
        return cls.model_construct(content=content, prompt=read_prompt(content))


def create_gateway(fleet: Fleet, options: ServerOptions) -> FastAPI:
    app = FastAPI(openapi_url=None)  # A replica has the document.
    app.router.route_class, app.state.large_bodies = Route, LargeBodies()
    errors = Counter[str]()

    async def refuse(request: Request, error: Exception) -> Response:
        errors[str(status_and_message(error)[0])] += 1
        return Refusal(error)

    for kind in (HTTPException, *STATUSES, Exception):
        app.add_exception_handler(kind, refuse)

    async def ask(member: Member, method: str, path: str, body: bytes) -> Response | None:
        try:
            async with fleet.call(member, method, path, body, SILENT_SECONDS) as reply:
                return Response(await reply.read(), reply.status, media_type="application/json")
        except ReplicaLost:
            return None

    async def ask_all(method: str, path: str, body: bytes = b"") -> dict[int, Response]:
        """The replies of those that can be reached, by their numbers."""
        members = [member for member in fleet.members if member.reachable]
        replies = await asyncio.gather(*(ask(member, method, path, body) for member in members))
        return {member.number: reply for member, reply in zip(members, replies, strict=True) if reply}

    async def states(path: str) -> dict[int, bytes]:
        """What the healthy ones say. One that hangs must not hold up the news of it."""
        members = [member for member in fleet.members if not member.trouble]
        replies = await asyncio.gather(*(ask(member, "GET", path, b"") for member in members))
        pairs = zip(members, replies, strict=True)
        return {each.number: bytes(reply.body) for each, reply in pairs if reply and reply.status_code == 200}

    async def some_states(path: str) -> list[Any]:
        if not (found := await states(path)):
            raise SchedulerGone(NONE_UP)
        return [json.decode(each) for each in found.values()]

    def health_of(serving: int) -> Response:
        if not serving:
            raise SchedulerGone(NONE_UP)
        status = "ok" if serving == len(fleet.members) else "degraded"
        return json_response({"status": status, "replicas": len(fleet.members), "serving": serving})

    @app.get("/health")
    async def health() -> Response:
        return health_of(sum(not member.trouble for member in fleet.members))

    @app.get("/health_generate")
    async def health_generate() -> Response:
        return health_of(len(await states("/health_generate")))

    @app.api_route("/flush_cache", methods=["GET", "POST"])
    async def flush_cache() -> Response:
        replies = await ask_all("POST", "/flush_cache")
        for number, reply in replies.items():
            if reply.status_code == 200:
                fleet.router.forget(number)
        if missed := len(fleet.members) - len(replies):
            raise SchedulerGone(f"{missed} of the replicas did not answer, and may not be flushed.")
        return _worst(replies)

    @app.post("/abort_request")
    async def abort_request(body: Unread) -> Response:
        return _worst(await ask_all("POST", "/abort_request", body.content))

    @app.get("/metrics")
    async def metrics() -> Response:
        texts = await states("/metrics")
        text = await asyncio.to_thread(merging.metrics, texts, len(fleet.members), dict(errors))
        return Response(text, media_type=CONTENT_TYPE)

    @app.get("/dashboard")
    async def dashboard() -> Response:
        """It needs no key, so it must read no body."""
        return Relay(fleet, b"", Prompt(), computed=False)

    @app.get("/dashboard/data")
    async def dashboard_data() -> Response:
        merged = merging.dashboard(await some_states("/dashboard/data"))
        return json_response(merged | {"time": time.monotonic()})

    @app.get("/server_info")
    @app.get("/get_server_info")
    async def server_info() -> Response:
        described = await some_states("/server_info")
        internal = [
            member.report._asdict() | {"trouble": member.trouble, "open_requests": open_requests}
            for member, open_requests in zip(fleet.members, fleet.router.open.tolist(), strict=True)
        ]
        return json_response(described[0] | {"dp_size": options.dp_size, "internal_states": internal})

    async def generate(body: Unread) -> Response:
        return Relay(fleet, body.content, body.prompt, computed=True)

    for path in GENERATING:
        app.add_api_route(path, generate, methods=["POST", "PUT"])

    @app.post("/cache/explain")
    async def explain_cache(body: Unread) -> Response:
        return Relay(fleet, body.content, body.prompt, computed=False)

    @app.api_route("/{path:path}", methods=METHODS)
    async def any_other(body: Unread) -> Response:
        return Relay(fleet, body.content, Prompt(), computed=False)

    return app


def _worst(replies: dict[int, Response]) -> Response:
    if not replies:
        raise SchedulerGone(NONE_UP)
    return max(replies.values(), key=lambda reply: reply.status_code)
