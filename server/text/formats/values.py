"""Reads the values of arguments, which models write as JSON or as Python."""

import ast
import json
import warnings
from typing import Any

MAX_PYTHON_CHARACTERS = 2**20
# Well within Python's own limit, which depends on how deep the caller's stack is already.
MAX_DEPTH = 128


def dump(value: Any) -> str:
    """As chat templates write JSON. Raises ValueError or TypeError for what JSON cannot hold."""
    return json.dumps(value, ensure_ascii=False, allow_nan=False)


def load(text: str) -> Any:
    """`text` itself, if it is no value that JSON can hold."""
    for read in (json.loads, _python):
        try:
            # Encoding fails where an escape has spelled half a surrogate pair.
            return json.loads(dump(_shallow(read(text))).encode())
        except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError, OverflowError):
            continue
    return text


def _python(text: str) -> Any:
    if len(text) > MAX_PYTHON_CHARACTERS:
        raise ValueError("too long to parse between two tokens")
    with warnings.catch_warnings(action="ignore"):  # Odd escapes and numbers would be quoted in the log.
        return ast.literal_eval(text.strip())


def _shallow(value: Any) -> Any:
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        if not (nested := [each for each in level if isinstance(each, dict | list | tuple)]):
            return value
        level = [inner for each in nested for inner in (each.values() if isinstance(each, dict) else each)]
    raise ValueError("nested too deeply")
