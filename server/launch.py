"""Starts the scheduler process and the HTTP server, and ends them together."""

import asyncio
import gc
import logging
import os
import signal
import socket
import sys
import time
from typing import Any

import uvicorn

from radixserve.errors import load_errors
from radixserve.models.files import fetch_metadata
from radixserve.server.link import SchedulerGone, SchedulerLink, launch_scheduler
from radixserve.server.options import ServerOptions
from radixserve.server.text.defaults import sampling_defaults

log = logging.getLogger(__name__)

BACKLOG = 4096
# Longer than clients keep an idle connection, so that we never close one that they are about to use.
KEEP_ALIVE_SECONDS = 75
DRAIN_SECONDS = 5

READY = """\
Ready in %.1f s at %s. Try:

curl %s/v1/chat/completions -H 'Content-Type: application/json' \\
  -d '{"messages": [{"role": "user", "content": "Why is the sky blue?"}], "max_tokens": 100}'
"""


def serve(model: str, options: ServerOptions, scheduler_module: str = "radixserve.scheduler.process") -> None:
    started = time.monotonic()
    # uvicorn raises a signal again once it has shut down. Exiting this way runs our clean-up.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    family = socket.AF_INET6 if ":" in options.host else socket.AF_INET
    no_port = f"Cannot listen on {options.host}:{options.port}"
    # Naming the protocol makes asyncio turn off Nagle's delay on each connection.
    with socket.socket(family, proto=socket.IPPROTO_TCP) as listener:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        with load_errors(no_port):  # before the model loads; nothing can connect until we listen
            listener.bind((options.host, options.port))
        folder = fetch_metadata(model)
        with launch_scheduler(model, folder, options, scheduler_module) as link:
            if not options.trust_remote_code:
                _keep_torch_out()
            # These take seconds to import, which the scheduler process now spends loading.
            from radixserve.server.api.app import create_app
            from radixserve.server.api.bodies import MAX_REQUEST_TOKENS
            from radixserve.server.api.service import Service
            from radixserve.server.text.intake import Intake
            from radixserve.server.text.tokenizer import Tokenizer

            try:
                tokenizer = Tokenizer(
                    folder,
                    options.chat_template,
                    options.trust_remote_code,
                    options.tool_call_parser,
                    options.reasoning_parser,
                )
            finally:
                ready = link.wait_until_ready()  # What is wrong with the model is told first.
            intake = Intake(tokenizer, ready, MAX_REQUEST_TOKENS)
            app = create_app(Service(link, intake, ready, options, model, sampling_defaults(folder)))
            config = uvicorn.Config(
                app,
                lifespan="off",
                log_level="warning",
                backlog=BACKLOG,
                timeout_keep_alive=KEEP_ALIVE_SECONDS,
                timeout_graceful_shutdown=DRAIN_SECONDS + 2,
            )
            gc.freeze()
            with load_errors(no_port):
                listener.listen(BACKLOG)
            host, port = listener.getsockname()[:2]
            url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
            log.info(READY, time.monotonic() - started, url, url)
            Server(config, link).run([listener])


def _keep_torch_out() -> None:
    """transformers imports torch wherever it can: hundreds of megabytes that tokenizing has no use for."""
    modules: dict[str, Any] = sys.modules
    modules.setdefault("torch", None)  # Python's mark for a module that is not there
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")


class Server(uvicorn.Server):
    """Ends with the scheduler, and tells the requests that outlast a shutdown why they were cut."""

    def __init__(self, config: uvicorn.Config, link: SchedulerLink) -> None:
        super().__init__(config)
        self._link = link

    async def serve(self, sockets: list[socket.socket] | None = None) -> None:
        delivering = asyncio.create_task(self._link.deliver())
        delivering.add_done_callback(lambda _: setattr(self, "should_exit", True))
        await super().serve(sockets)
        if delivering.done():
            delivering.result()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        error = SchedulerGone("The server is shutting down.")
        asyncio.get_running_loop().call_later(DRAIN_SECONDS, self._link.fail_all, error)
        await super().shutdown(sockets)
