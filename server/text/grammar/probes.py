"""Asks llguidance whether it accepts a piece of a grammar as it is."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any

MAX_REMEMBERED = 16384
# An agent sends the same tools on every turn. The keys are SHA-256 digests, because a piece can be large.
_answers: dict[bytes, bool] = {}


def schema_compiles(schema: Mapping[str, Any]) -> bool:
    return rule_compiles(f"%json {json.dumps(schema)}")


def rule_compiles(body: str) -> bool:
    from llguidance import LLMatcher

    digest = hashlib.sha256(body.encode()).digest()
    if (answer := _answers.get(digest)) is None:
        if len(_answers) >= MAX_REMEMBERED:
            _answers.clear()
        answer = _answers[digest] = not LLMatcher.validate_grammar(f"start: {body}")
    return answer
