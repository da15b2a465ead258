"""Reads the values of arguments, which models write as JSON or as Python."""

import ast
import json
import re
from typing import Any

MAX_PYTHON_CHARACTERS = 2**20
_ESCAPE = re.compile(r"""(\\[\n\\'"abfnrtvxuUN0-7])|\\""")


def dump(value: Any) -> str:
    """As chat templates write JSON. Raises ValueError or TypeError for what JSON cannot hold."""
    return json.dumps(value, ensure_ascii=False, allow_nan=False)


def load(text: str) -> Any:
    """`text` itself, if it is no value that JSON can hold."""
    for read in (json.loads, _python):
        try:
            # Encoding fails where an escape has spelled half a surrogate pair.
            return json.loads(dump(read(text)).encode())
        except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError, OverflowError):
            continue
    return text


def _python(text: str) -> Any:
    if len(text) > MAX_PYTHON_CHARACTERS:
        raise ValueError("too long to parse between two tokens")
    # Python keeps a backslash that escapes nothing, but warns of it in the log.
    return ast.literal_eval(_ESCAPE.sub(lambda escape: escape[1] or "\\\\", text.strip()))
