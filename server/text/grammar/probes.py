"""Asks llguidance what it makes of a small piece of a grammar."""

import functools
import json
from collections.abc import Mapping
from typing import Any


def compiles(schema: Mapping[str, Any]) -> bool:
    """Whether llguidance accepts `schema`, which it does only if some value fits."""
    return _is_valid(f"start: %json {json.dumps(schema)}")


@functools.lru_cache(maxsize=256)
def _is_valid(grammar: str) -> bool:
    from llguidance import LLMatcher

    return not LLMatcher.validate_grammar(grammar)
