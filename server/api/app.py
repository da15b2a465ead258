"""The routes."""

import asyncio
import time

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from radixserve.errors import RequestError
from radixserve.server.api.replies import ChatWriter, CompletionWriter, error_json
from radixserve.server.api.schemas import ChatBody, CompletionBody
from radixserve.server.api.transport import AnswerResponse, json_response, read_body
from radixserve.server.link import SchedulerGone, SchedulerLink
from radixserve.server.text.intake import Intake


async def _refuse(request: Request, error: Exception) -> Response:
    match error:
        case RequestError():
            return json_response(error_json(str(error), 400, error.param, error.code), 400)
        case HTTPException():
            return json_response(error_json(error.detail, error.status_code), error.status_code)
        case _:
            return json_response(error_json(str(error), 503), 503)


def create_app(link: SchedulerLink, intake: Intake, model: str) -> FastAPI:
    app = FastAPI(openapi_url=None)
    for kind in (RequestError, HTTPException, SchedulerGone, ClientDisconnect):
        app.add_exception_handler(kind, _refuse)
    card = {
        "id": model,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "radixserve",
        "max_model_len": intake.context,
    }

    # Templates and tokenizing run in a thread, so that a long prompt holds up no stream.
    @app.post("/v1/completions")
    async def completions(request: Request) -> Response:
        body = CompletionBody.parse(await read_body(request))
        generations = await asyncio.to_thread(intake.completions, body.prompt, body.params(), body.stream)
        return AnswerResponse(CompletionWriter(body, model), link.generate(generations), body.stream)

    @app.post("/v1/chat/completions")
    async def chat_completions(request: Request) -> Response:
        body = ChatBody.parse(await read_body(request))
        generations = await asyncio.to_thread(intake.chats, [body.messages], body.params(), body.stream)
        return AnswerResponse(ChatWriter(body, model), link.generate(generations), body.stream)

    @app.get("/v1/models")
    async def models() -> Response:
        return json_response({"object": "list", "data": [card]})

    @app.get("/v1/models/{name:path}")
    async def one_model(name: str) -> Response:
        return json_response(card)

    @app.get("/health")
    async def health() -> Response:
        if not link.alive:
            raise HTTPException(503, "The scheduler process has ended.")
        return json_response({"status": "ok"})

    @app.api_route("/flush_cache", methods=["GET", "POST"])
    async def flush_cache() -> Response:
        if await link.flush(next(intake.ids)):
            return json_response({"flushed": True})
        refusal = error_json("Requests are running, so the cache was not flushed. Try again when idle.", 409)
        return json_response({"flushed": False, **refusal}, 409)

    return app
