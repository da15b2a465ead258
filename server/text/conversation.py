"""Checks a conversation, and brings it to the form that chat templates expect."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from radixserve.errors import RequestError
from radixserve.server.text.formats.values import dump

Message = Mapping[str, Any]

ROLES = ("system", "developer", "user", "assistant", "tool")
MAX_MESSAGES = 16_384
MAX_CALLS = 512  # in a message
# Clients and templates each use one of these.
REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
UNSUPPORTED = ("audio", "function_call", "images")


def plain_messages(messages: Any, developer_role: str) -> list[Message]:
    """Each message with its content as one string, and without the fields that are null."""
    if not isinstance(messages, Sequence) or isinstance(messages, str) or not messages:
        raise RequestError("messages must be a list of at least one message.", "messages")
    if len(messages) > MAX_MESSAGES:
        raise RequestError(
            f"messages has {len(messages):,} entries, over {MAX_MESSAGES:,}. Drop some.", "messages"
        )
    plain: list[Message] = []
    for i, message in enumerate(messages):
        if not isinstance(message, Mapping) or message.get("role") not in ROLES:
            raise RequestError(f"messages.{i}.role must be one of {', '.join(ROLES)}.", "messages")
        given = {name: value for name, value in message.items() if value is not None}
        role = developer_role if given["role"] == "developer" else given["role"]
        if field := next((name for name in UNSUPPORTED if given.get(name)), None):
            raise RequestError(f"messages.{i}.{field} is not supported. Leave it out.", "messages")
        content = given.get("content", given.get("refusal", "") if role in ("assistant", "tool") else None)
        given |= {"role": role, "content": _text(content, f"messages.{i}.content")}
        if (calls := given.pop("tool_calls", None)) and role == "assistant":
            given["tool_calls"] = _calls(calls, f"messages.{i}.tool_calls")
        if "reasoning_content" in given:
            given["reasoning_content"] = _text(given["reasoning_content"], f"messages.{i}.reasoning_content")
        # Some servers' replies have objects under the other names, and clients send them back.
        thoughts = [text for name in REASONING_FIELDS if isinstance(text := given.pop(name, None), str)]
        given |= dict.fromkeys(REASONING_FIELDS, thoughts[0]) if thoughts else {}
        if not isinstance(given.get("tool_call_id", ""), str | int):
            raise RequestError(f"messages.{i}.tool_call_id must be a string.", "messages")
        plain.append(
            given | ({"tool_call_id": str(given["tool_call_id"])} if "tool_call_id" in given else {})
        )
    return plain


def _calls(calls: Any, place: str) -> list[Message]:
    if not isinstance(calls, list | tuple) or len(calls) > MAX_CALLS:
        raise RequestError(f"{place} must be a list of up to {MAX_CALLS} calls.", "messages")
    plain: list[Message] = []
    for i, call in enumerate(calls):
        function = call.get("function") if isinstance(call, Mapping) else None
        if not (isinstance(function, Mapping) and isinstance(name := function.get("name"), str)):
            raise RequestError(f"{place}.{i}.function must be an object with a name.", "messages")
        arguments = _arguments(function.get("arguments"), f"{place}.{i}.function.arguments")
        function = {"name": name, "arguments": arguments}
        plain.append({"id": str(call.get("id") or ""), "type": "function", "function": function})
    return plain


def _arguments(given: Any, place: str) -> Mapping[str, Any]:
    """Text that is no JSON object is not refused: a model wrote it, and the conversation must go on."""
    if not isinstance(given, str | Mapping | None):
        raise RequestError(f"{place} must be a string of JSON.", "messages")
    try:
        arguments = json.loads(given.strip() or "{}") if isinstance(given, str) else dict(given or {})
        dump(arguments)
    except (ValueError, TypeError, RecursionError):
        arguments = None
    return arguments if isinstance(arguments, dict) else {"arguments": str(given)}


def _text(content: Any, place: str) -> str:
    if isinstance(content, str):
        return content
    if not isinstance(content, Sequence):
        raise RequestError(f"{place} must be a string or a list of text parts.", "messages")
    return "".join(_part(part, place) for part in content)


def _part(part: Any, place: str) -> str:
    kind = part.get("type") if isinstance(part, Mapping) else None
    if not isinstance(text := part.get(kind) if kind in ("text", "refusal") else part, str):
        raise RequestError(
            f"{place} has a part of type {kind!r:.40}. Each needs the type 'text', and a text string.",
            "messages",
        )
    return text
