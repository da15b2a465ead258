"""SGLang's own routes, so that its scripts and its router work."""

import asyncio
import dataclasses
import weakref
from importlib import metadata

from fastapi import FastAPI, Response

from radixserve.server.api.service import Service
from radixserve.server.api.sglang.bodies import AbortBody, GenerateBody
from radixserve.server.api.sglang.replies import GenerateWriter
from radixserve.server.api.transport import json_response
from radixserve.server.text.generation import Generation
from radixserve.server.text.intake import Job
from radixserve.server.text.params import SamplingParams


def add_routes(app: FastAPI, service: Service) -> None:
    writers: weakref.WeakSet[GenerateWriter] = weakref.WeakSet()  # Aborting one that has ended does nothing.

    def prepare(body: GenerateBody) -> tuple[list[Generation], GenerateWriter]:
        rows = body.rows()
        jobs = [Job(row.prompt, service.params(**row.params()), row.score_from) for row in rows]
        generations = service.intake.each_completion(jobs, body.stream)
        return generations, GenerateWriter(body, rows, [generation.request.id for generation in generations])

    @app.post("/generate")
    @app.put("/generate")
    async def generate(body: GenerateBody) -> Response:
        service.link.check_room()
        generations, writer = await asyncio.to_thread(prepare, body)
        writers.add(writer)
        return service.answer(generations, writer)

    @app.post("/abort_request")
    async def abort_request(body: AbortBody) -> Response:
        service.link.cut_short([each for writer in writers for each in writer.requests_of(body)])
        return Response()

    @app.get("/health_generate")
    async def health_generate() -> Response:
        service.link.check_health()
        if not service.link.open_requests:  # Behind others, it could wait until a router took us for dead.
            generations = service.intake.completions([0], SamplingParams(max_tokens=1), stream=False)
            async for _ in service.link.generate(generations):
                pass
        return json_response({"status": "ok"})

    model = {
        "model_path": service.model_path,
        "served_model_name": service.model,
        "tokenizer_path": service.model_path,
        "is_generation": True,
        "has_image_understanding": False,
        "has_audio_understanding": False,
        "preferred_sampling_params": service.sampling_defaults,
    }
    server = (
        dataclasses.asdict(service.options)
        | model
        | {
            "api_key": None,
            "dp_size": 1,
            "context_length": service.ready.context,
            "max_total_num_tokens": service.ready.pool_slots,
            "max_req_input_len": service.intake.context - 1,
            "internal_states": [{}],  # one for each replica
            "version": metadata.version("radixserve"),
        }
    )

    @app.get("/model_info")
    @app.get("/get_model_info")
    async def model_info() -> Response:
        return json_response(model)

    @app.get("/server_info")
    @app.get("/get_server_info")
    async def server_info() -> Response:
        return json_response(server)
