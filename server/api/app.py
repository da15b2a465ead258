"""Assembles the FastAPI app from the routes of every protocol."""

from collections import Counter
from importlib import metadata

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException

from radixserve.scheduler.messages import Flush, Flushed
from radixserve.server.api import anthropic, insight, openai, responses, sglang, tokens
from radixserve.server.api.refusal import Refusal
from radixserve.server.api.routing import LargeBodies, Route
from radixserve.server.api.service import Service
from radixserve.server.api.transport import STATUSES, error_json, json_response, status_and_message


def create_app(service: Service) -> FastAPI:
    app = FastAPI(
        title="radixserve",
        version=metadata.version("radixserve"),
        docs_url=None,  # FastAPI's documentation pages would fetch scripts from other sites.
        redoc_url=None,
        responses={"4XX": {"description": "Refused"}, "5XX": {"description": "Failed"}},
    )
    app.router.route_class = Route
    app.state.large_bodies, app.state.errors = LargeBodies(), Counter[str]()

    async def refuse(request: Request, error: Exception) -> Response:
        app.state.errors[str(status_and_message(error)[0])] += 1
        return Refusal(error)

    # After the handler for a plain Exception has replied, Starlette raises it again, so it is logged.
    for kind in (HTTPException, *STATUSES, Exception):
        app.add_exception_handler(kind, refuse)
    for protocol in (openai, responses, anthropic, sglang, tokens, insight):
        protocol.add_routes(app, service)

    @app.get("/health")
    async def health() -> Response:
        service.link.check_health()
        return json_response({"status": "ok"})

    @app.get("/flush_cache")
    @app.post("/flush_cache")
    async def flush_cache() -> Response:
        if (await service.link.ask(Flush(next(service.intake.ids)), Flushed)).flushed:
            return json_response({"flushed": True})
        busy = HTTPException(409, "Requests are running, so the cache was not flushed. Try again when idle.")
        return json_response({"flushed": False, **error_json(busy)}, 409)

    return app
