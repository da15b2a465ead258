"""Works out which prefixes of a prompt the request asks to pin, and for how long.

A pinned prefix is kept from eviction until its time runs out. A mark is a `cache_control` field on a tool, a
message or a part of a message. It pins the prompt up to that point.
"""

import contextlib
import re
from collections.abc import Iterator, Mapping
from typing import Any

from radixserve.errors import RequestError
from radixserve.server.text.chat import Chat
from radixserve.server.text.offsets import ChatOffsets
from radixserve.server.text.params import MAX_PIN_SECONDS

DEFAULT_SECONDS = 300
MAX_MARKS = 8  # If a chat has more marks, only the last ones count.
_UNITS = {"s": 1, "m": 60, "h": 3600}


def cache_control_seconds(control: Any) -> float | None:
    """Return the seconds that Anthropic's `cache_control` asks for, or None if it is absent."""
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
    """Return the seconds that OpenAI's `prompt_cache_retention` asks for, or None if it is absent."""
    known = {None: None, "in_memory": DEFAULT_SECONDS, "in-memory": DEFAULT_SECONDS, "24h": MAX_PIN_SECONDS}
    if retention not in known:
        raise RequestError("prompt_cache_retention must be in_memory or 24h.", "prompt_cache_retention")
    return known[retention]


def marked_prefixes(offsets: ChatOffsets, whole: list[int]) -> dict[int, float]:
    """Map the length in tokens of each marked prefix to the seconds for which to pin it.

    A mark at the very end of the chat pins the whole prompt, which means each length in `whole`.
    """
    pins: dict[int, float] = {}
    for message, at, seconds in list(_marks(offsets.chat))[-MAX_MARKS:]:
        with contextlib.suppress(RequestError):  # The template may refuse the placeholder.
            cut = offsets.tool_end(at or 0) if message is None else offsets.prefix_end(message, at)
            for length in whole if cut == len(offsets.text) else [offsets.tokens_before(cut)]:
                pins[length] = max(seconds, pins.get(length, 0))
    return pins


def _marks(chat: Chat) -> Iterator[tuple[int | None, int | None, float]]:
    """Yield each mark of the chat, in prompt order.

    A mark on a tool is (None, the tool's index, seconds). A mark in a message is (the message's index, an
    offset in its text, seconds), where an offset of None means the end of the message.
    """
    for i, tool in enumerate(chat.tools):
        if seconds := cache_control_seconds(tool.cache_control):
            yield None, i, seconds
    for i, message in enumerate(chat.messages):
        content, offset = message.get("content"), 0
        parts = content if isinstance(content, list | tuple) else ()
        for number, part in enumerate(parts, 1):
            offset += len(part if isinstance(part, str) else part[part["type"]])
            if isinstance(part, Mapping) and (seconds := cache_control_seconds(part.get("cache_control"))):
                yield i, offset if number < len(parts) else None, seconds
        if "cache_control" in message and (seconds := cache_control_seconds(message["cache_control"])):
            yield i, None, seconds
