"""Starts the scheduler process and the HTTP server, and ends them together."""

import asyncio
import gc
import logging
import signal
import socket
import sys
import time

import uvicorn

from radixserve.errors import LoadError
from radixserve.models.files import fetch_metadata
from radixserve.server.link import SchedulerLink, launch_scheduler
from radixserve.server.options import ServerOptions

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


def serve(model: str, options: ServerOptions) -> None:
    started = time.monotonic()
    # uvicorn raises a signal again once it has shut down. Exiting this way runs our clean-up.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    with _bind(options.host, options.port) as listener:
        folder = fetch_metadata(model)
        with launch_scheduler(model, folder, options) as link:
            # These take seconds to import, which the scheduler process now spends loading.
            from radixserve.server.api.app import create_app
            from radixserve.server.text.intake import Intake
            from radixserve.server.text.tokenizer import Tokenizer

            try:
                tokenizer = Tokenizer(folder, options.chat_template, options.trust_remote_code)
            finally:
                ready = link.wait_until_ready()  # What is wrong with the model is told first.
            app = create_app(link, Intake(tokenizer, ready), options.served_model_name or model)
            config = uvicorn.Config(
                app,
                lifespan="off",
                log_level="warning",
                backlog=BACKLOG,
                timeout_keep_alive=KEEP_ALIVE_SECONDS,
                timeout_graceful_shutdown=DRAIN_SECONDS,
            )
            gc.freeze()
            listener.listen(BACKLOG)
            host, port = listener.getsockname()[:2]
            url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
            log.info(READY, time.monotonic() - started, url, url)
            asyncio.run(_run(uvicorn.Server(config), listener, link))


def _bind(host: str, port: int) -> socket.socket:
    """Claim the port before the model loads. Nothing can connect until we listen."""
    # Naming the protocol makes asyncio turn off Nagle's delay on each connection.
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET, proto=socket.IPPROTO_TCP)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind((host, port))
    except (OSError, OverflowError) as error:
        listener.close()
        raise LoadError(
            f"Cannot listen on {host}:{port}: {error}. Choose another --host or --port."
        ) from error
    return listener


async def _run(server: uvicorn.Server, listener: socket.socket, link: SchedulerLink) -> None:
    delivering = asyncio.create_task(link.deliver())
    delivering.add_done_callback(lambda _: setattr(server, "should_exit", True))
    await server.serve([listener])
    if delivering.done():
        delivering.result()
