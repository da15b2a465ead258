"""An OpenAI-compatible LLM server that never computes a prefix twice."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from radixserve.errors import LoadError
    from radixserve.llm import LLM
    from radixserve.server.text.completion import Completion, TokenLogprob
    from radixserve.server.text.params import SamplingParams

__all__ = ["LLM", "Completion", "LoadError", "SamplingParams", "TokenLogprob"]

# Each is imported on first use, so that radixserve.cache loads nothing but NumPy.
_HOMES = {
    "LLM": "llm",
    "Completion": "server.text.completion",
    "LoadError": "errors",
    "SamplingParams": "server.text.params",
    "TokenLogprob": "server.text.completion",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'radixserve' has no attribute {name!r}")
    return getattr(importlib.import_module(f"radixserve.{_HOMES[name]}"), name)
