"""Asks llguidance whether it accepts a piece of a grammar as it is."""

import functools
import json
from collections.abc import Mapping
from typing import Any


def schema_compiles(schema: Mapping[str, Any]) -> bool:
    return rule_compiles(f"%json {json.dumps(schema)}")


@functools.lru_cache(maxsize=512)
def rule_compiles(body: str) -> bool:
    from llguidance import LLMatcher

    return not LLMatcher.validate_grammar(f"start: {body}")
