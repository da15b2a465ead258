"""Parses and writes the values of tool arguments, which models write as JSON or as Python literals."""

import ast
import json
import warnings
from typing import Any

MAX_PYTHON_CHARACTERS = 2**20
# This is well below Python's recursion limit, so that the result does not depend on how deep the caller's
# stack is.
MAX_DEPTH = 128


def dump(value: Any) -> str:
    """Write JSON as chat templates do. Raises ValueError or TypeError for a value that JSON cannot hold."""
    return json.dumps(value, ensure_ascii=False, allow_nan=False)


def load(text: str) -> Any:
    """Parse JSON or a Python literal. Returns `text` itself if it is not a value that JSON can hold."""
    for read in (json.loads, _python):
        try:
            # Encoding rejects a string in which an escape gives half of a surrogate pair.
            return json.loads(dump(_shallow(read(text))).encode())
        except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError, OverflowError):
            continue
    return text


def _python(text: str) -> Any:
    if len(text) > MAX_PYTHON_CHARACTERS:
        raise ValueError("too long to parse between two tokens")
    # Python's warnings about odd escapes and numbers would quote the model's output in the log.
    with warnings.catch_warnings(action="ignore"):
        return ast.literal_eval(text.strip())


def _shallow(value: Any) -> Any:
    """Return `value`, or raise ValueError if it is nested deeper than MAX_DEPTH."""
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        if not (nested := [each for each in level if isinstance(each, dict | list | tuple)]):
            return value
        level = [inner for each in nested for inner in (each.values() if isinstance(each, dict) else each)]
    raise ValueError("nested too deeply")
