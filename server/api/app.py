"""Puts the protocols' routes together."""

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from radixserve.errors import RequestError
from radixserve.scheduler.messages import Flush, Flushed
from radixserve.server.api import anthropic, insight, openai, responses, sglang, tokens
from radixserve.server.api.service import Service
from radixserve.server.api.transport import error_json, json_response, status_and_message
from radixserve.server.link import SchedulerGone


async def _refuse(request: Request, error: Exception) -> Response:
    shape = anthropic.error_json if request.scope["path"].startswith(anthropic.PATH) else error_json
    return json_response(shape(error), status_and_message(error)[0])


def create_app(service: Service) -> FastAPI:
    app = FastAPI(openapi_url=None)
    for kind in (RequestError, HTTPException, SchedulerGone, ClientDisconnect):
        app.add_exception_handler(kind, _refuse)
    for protocol in (openai, responses, anthropic, sglang, tokens, insight):
        protocol.add_routes(app, service)

    @app.get("/health")
    async def health() -> Response:
        if not service.link.alive:
            raise HTTPException(503, "The scheduler process has ended.")
        return json_response({"status": "ok"})

    @app.api_route("/flush_cache", methods=["GET", "POST"])
    async def flush_cache() -> Response:
        if (await service.link.ask(Flush(next(service.intake.ids)), Flushed)).flushed:
            return json_response({"flushed": True})
        busy = HTTPException(409, "Requests are running, so the cache was not flushed. Try again when idle.")
        return json_response({"flushed": False, **error_json(busy)}, 409)

    return app
