"""The observability routes: /metrics, /dashboard and /cache/explain.

Each asks the scheduler process for its state. `metrics` formats the reply for Prometheus, and dashboard.html
polls it as JSON. /cache/explain first tokenizes the prompt, and `text.explain` words the result.
"""

import time
from importlib.resources import files
from typing import Any

from fastapi import FastAPI, Response

from radixserve.errors import RequestError
from radixserve.scheduler.messages import Explain, Explained, Inspect, Snapshot
from radixserve.server.api.insight import metrics
from radixserve.server.api.lanes import in_lane
from radixserve.server.api.openai.bodies import ChatBody
from radixserve.server.api.service import Service
from radixserve.server.api.transport import json_response
from radixserve.server.text.explain import explain

# The dashboard may run its own script and talk to this server, and nothing else.
CONTENT_SECURITY_POLICY = "default-src 'unsafe-inline'; connect-src 'self'; img-src data:"


class ExplainBody(ChatBody):
    messages: Any = None
    prompt: Any = None
    logprobs: Any = None  # Chats give a boolean and completions give a number, so any value is accepted.


def add_routes(app: FastAPI, service: Service) -> None:
    link, intake = service.link, service.intake
    page = (files(__name__) / "dashboard.html").read_bytes()

    @app.post("/cache/explain")
    async def explain_cache(body: ExplainBody) -> Response:
        if (body.messages is None) == (body.prompt is None):
            raise RequestError("Give either messages or prompt.", "messages")
        salt = service.params(cache_salt=body.cache_salt).cache_salt
        prompt = await in_lane(
            intake.tokenize_with_offsets, body.prompt if body.messages is None else body.chat(), salt
        )
        found = await link.ask(Explain(next(intake.ids), prompt.ids[:-1], salt), Explained)
        return json_response(await in_lane(explain, prompt, found))

    @app.get("/metrics")
    async def prometheus() -> Response:
        snapshot = await link.ask(Inspect(next(intake.ids)), Snapshot)
        text = metrics.render(metrics.families(snapshot, link.restarts, app.state.errors))
        return Response(text, media_type=metrics.CONTENT_TYPE)

    @app.get("/dashboard")
    async def dashboard() -> Response:
        return Response(
            page, media_type="text/html", headers={"content-security-policy": CONTENT_SECURITY_POLICY}
        )

    @app.get("/dashboard/data")
    async def dashboard_data() -> Response:
        now = await link.ask(Inspect(next(intake.ids), picture=True), Snapshot)
        return json_response(
            {
                "model": service.model,
                "time": time.monotonic(),
                **{name: getattr(now, name) for name in ("running", "waiting", "counts", "cached")},
                "pools": {name: pool._asdict() for name, pool in now.pools.items()},
                "tiers": {name: tier._asdict() for name, tier in now.tiers.items()},
                "picture": [box._asdict() for box in now.picture],
            }
        )
