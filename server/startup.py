"""Starts a scheduler process and a tokenizer, side by side."""

import contextlib
import os
import sys
from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

from radixserve.models.files import fetch_metadata
from radixserve.server.child import Child
from radixserve.server.link import SchedulerLink
from radixserve.server.options import ServerOptions
from radixserve.server.text.defaults import sampling_defaults

if TYPE_CHECKING:
    from radixserve.server.api.service import Service

SCHEDULER_MODULE = "radixserve.scheduler.process"


@contextlib.contextmanager
def open_service(
    model: str, options: ServerOptions, scheduler_module: str = SCHEDULER_MODULE
) -> Iterator["Service"]:
    """Nothing is answered until its link's `deliver` runs."""
    folder = fetch_metadata(model)
    link = SchedulerLink(partial(Child, model, folder, options, scheduler_module), options)
    try:
        if not options.trust_remote_code:
            keep_torch_out()
        # These take seconds to import, which the scheduler process now spends loading.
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
            link.wait_until_ready()  # What is wrong with the model is told first.
            raise
        ready = link.wait_until_ready()
        intake = Intake(tokenizer, ready, MAX_REQUEST_TOKENS)
        yield Service(link, intake, ready, options, model, sampling_defaults(folder))
    finally:
        link.end()


def keep_torch_out() -> None:
    """transformers imports torch wherever it can: hundreds of megabytes that tokenizing has no use for."""
    modules: dict[str, Any] = sys.modules
    modules.setdefault("torch", None)  # Python's mark for a module that is not there
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
