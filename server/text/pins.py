"""Which prefixes of a prompt its request asks to keep, and for how long."""

import contextlib
import re
from bisect import bisect_right
from collections.abc import Iterator, Mapping
from typing import Any

from radixserve.errors import RequestError
from radixserve.server.text.chat import Chat
from radixserve.server.text.params import MAX_PIN_SECONDS
from radixserve.server.text.places import Places

DEFAULT_SECONDS = 300
MAX_MARKS = 8  # the last so many count
_UNITS = {"s": 1, "m": 60, "h": 3600}


def control_seconds(control: Any) -> float | None:
    """Of Anthropic's `cache_control`."""
    if control is None:
        return None
    ttl = control.get("ttl") if isinstance(control, Mapping) else ""
    if ttl is None:
        return DEFAULT_SECONDS
    given = re.fullmatch(r"([0-9]{1,5})([smh])", str(ttl))
    if not (given and 0 < (seconds := int(given[1]) * _UNITS[given[2]]) <= MAX_PIN_SECONDS):
        raise RequestError(
            'cache_control must be an object, and its ttl from "1s" to "24h", such as "5m".', "cache_control"
        )
    return seconds


def retention_seconds(retention: str | None) -> float | None:
    """Of OpenAI's `prompt_cache_retention`."""
    known = {None: None, "in_memory": DEFAULT_SECONDS, "in-memory": DEFAULT_SECONDS, "24h": MAX_PIN_SECONDS}
    if retention not in known:
        raise RequestError("prompt_cache_retention must be in_memory or 24h.", "prompt_cache_retention")
    return known[retention]


def marked(places: Places, whole: list[int]) -> dict[int, float]:
    """Lengths and seconds. A mark at the chat's end pins the lengths that stand for the `whole` prompt."""
    pins: dict[int, float] = {}
    for message, at, seconds in list(_marks(places.chat))[-MAX_MARKS:]:
        with contextlib.suppress(RequestError):  # The template refuses the stand-in.
            cut = places.after_tool(at or 0) if message is None else places.after(message, at)
            for length in whole if cut == len(places.text) else [bisect_right(places.token_ends, cut)]:
                pins[length] = max(seconds, pins.get(length, 0))
    return pins


def _marks(chat: Chat) -> Iterator[tuple[int | None, int | None, float]]:
    """A message and an offset in its text, which is None for its end; or no message, and a tool."""
    for i, tool in enumerate(chat.tools):
        if seconds := control_seconds(tool.cache_control):
            yield None, i, seconds
    for i, message in enumerate(chat.messages):
        content, offset = message.get("content"), 0
        parts = content if isinstance(content, list | tuple) else ()
        for number, part in enumerate(parts, 1):
            offset += len(part if isinstance(part, str) else part[part["type"]])
            if isinstance(part, Mapping) and (seconds := control_seconds(part.get("cache_control"))):
                yield i, offset if number < len(parts) else None, seconds
        if seconds := control_seconds(message.get("cache_control")):
            yield i, None, seconds
