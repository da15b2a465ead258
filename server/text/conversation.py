"""Checks a conversation, and brings it to the form that chat templates expect."""

from collections.abc import Mapping, Sequence
from typing import Any

from radixserve.errors import RequestError

Message = Mapping[str, Any]

ROLES = ("system", "developer", "user", "assistant", "tool")
MAX_MESSAGES = 16_384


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
        content = given.get("content", "" if role == "assistant" else None)
        plain.append({**given, "role": role, "content": _text(content, f"messages.{i}.content")})
    return plain


def _text(content: Any, place: str) -> str:
    if isinstance(content, str):
        return content
    if not isinstance(content, Sequence):
        raise RequestError(f"{place} must be a string or a list of text parts.", "messages")
    for part in content:
        kind = part.get("type") if isinstance(part, Mapping) else None
        if kind != "text" or not isinstance(part.get("text"), str):
            raise RequestError(
                f"{place} has a part of type {kind!r:.40}. Each needs the type 'text', and a text string.",
                "messages",
            )
    return "".join(part["text"] for part in content)
