"""Starts the scheduler process, and loads the tokenizer while that process loads the model."""

import contextlib
import os
import sys
from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

from radixserve.models.files import fetch_metadata
from radixserve.server.link import SchedulerLink
from radixserve.server.options import ServerOptions
from radixserve.server.scheduler_process import SchedulerProcess
from radixserve.server.text.defaults import sampling_defaults

if TYPE_CHECKING:
    from radixserve.server.api.service import Service

SCHEDULER_MODULE = "radixserve.scheduler.process"


@contextlib.contextmanager
def open_service(
    model: str, options: ServerOptions, scheduler_module: str = SCHEDULER_MODULE
) -> Iterator["Service"]:
    """Load everything that the routes need. The caller must run `service.link.deliver` to get replies."""
    folder = fetch_metadata(model)
    link = SchedulerLink(partial(SchedulerProcess, model, folder, options, scheduler_module), options)
    try:
        if not options.trust_remote_code:
            keep_torch_out()
        # These imports take seconds, so they overlap with the scheduler's loading of the model.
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
        except Exception:
            link.wait_until_ready()  # If the model fails to load too, report that error instead.
            raise
        ready = link.wait_until_ready()
        intake = Intake(tokenizer, ready, MAX_REQUEST_TOKENS)
        yield Service(link, intake, ready, options, model, sampling_defaults(folder))
    finally:
        link.end()


def keep_torch_out() -> None:
    """Keep transformers from importing torch, which takes hundreds of megabytes and is not needed here."""
    modules: dict[str, Any] = sys.modules
    modules.setdefault("torch", None)  # With None here, `import torch` raises ImportError.
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
