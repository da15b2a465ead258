"""Converts Anthropic's messages, which are lists of content blocks, to OpenAI-style chat messages.

A body may have thousands of blocks, so they are dataclasses, which pydantic builds several times faster than
Fields. Each optional field must then accept None itself.
"""

import itertools
import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal

from pydantic_core import PydanticCustomError

from radixserve.server.api.bodies import Many, string_shorthand, tagged_union
from radixserve.server.api.transport import Json

# Claude Code opens its system prompt with this line. The line differs in each request, so it is removed:
# otherwise nothing after it would ever hit the cache.
BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\n?")

# The JSON is spaced as models write it, so that its tokens hit the cache.
_dump = json.JSONEncoder(ensure_ascii=False).encode


@dataclass(slots=True, kw_only=True)
class Cacheable:
    cache_control: Any = None


@dataclass(slots=True, kw_only=True)
class Text(Cacheable):
    text: str


Texts = Annotated[Many[Annotated[Text, tagged_union(text=Text)]], string_shorthand("text", type="text")]


@dataclass(slots=True, kw_only=True)
class Thinking(Cacheable):
    thinking: str | None = None  # A redacted_thinking block has no text.


@dataclass(slots=True, kw_only=True)
class ToolUse(Cacheable):
    id: str
    name: str
    input: dict[str, Any]

    def call(self) -> Json:
        function = {"name": self.name, "arguments": _dump(self.input)}
        return {"id": self.id, "type": "function", "function": function}


@dataclass(slots=True, kw_only=True)
class ToolResult(Cacheable):
    tool_use_id: str
    content: Texts | None = None
    is_error: bool | None = None
    status: Literal["completed", "failed"] | None = None

    def message(self) -> Json:
        # Templates have no flag for a failure, so the text must say it.
        flag = [Text(text="Error: ")] if self.is_error or self.status == "failed" else []
        content = _content(flag + (self.content or []))
        return _marked({"role": "tool", "tool_call_id": self.tool_use_id, "content": content}, self)


Block = Annotated[
    Text | Thinking | ToolUse | ToolResult,
    tagged_union(
        text=Text, thinking=Thinking, redacted_thinking=Thinking, tool_use=ToolUse, tool_result=ToolResult
    ),
]
# Each of these blocks has a type name, and one role that may send it. Any role may send text.
BLOCK_ROLES = {
    Thinking: ("thinking", "assistant"),
    ToolUse: ("tool_use", "assistant"),
    ToolResult: ("tool_result", "user"),
}


@dataclass(slots=True, kw_only=True)
class Message:
    role: Literal["user", "assistant", "system"]
    content: Annotated[Many[Block], string_shorthand("text", type="text")]

    def __post_init__(self) -> None:
        for block in self.content:
            kind, role = BLOCK_ROLES.get(type(block), ("text", self.role))
            if role != self.role:
                raise PydanticCustomError(
                    "role", "A {kind} block needs the role {role}", {"kind": kind, "role": role}
                )


def chat_messages(system: Sequence[Text], messages: Sequence[Message]) -> list[Json]:
    """Convert a request's system prompt and messages to chat messages."""
    prompt = [replace(block, text=BILLING_LINE.sub("", block.text)) for block in system]
    chat: list[Json] = []
    if _text(prompt):
        messages = [Message(role="system", content=[*prompt]), *messages]
    # Consecutive messages of one role form one turn.
    for role, run in itertools.groupby(messages, lambda message: message.role):
        chat += _turn(role, run)
    return chat


def _turn(role: str, messages: Iterable[Message]) -> list[Json]:
    """Return one turn's chat messages: one for each tool result, and then one for all the other blocks."""
    turn: Json = {"role": role, "content": ""}
    texts: list[Text] = []
    results, calls, thoughts = [], [], []
    for message in messages:
        paragraph = []
        for block in message.content:
            if isinstance(block, Text):
                paragraph.append(block)
            elif isinstance(block, ToolResult):
                results.append(block.message())
            elif isinstance(block, Thinking):
                thoughts.append(block.thinking or "")
                _marked(turn, block)
            elif isinstance(block, ToolUse):
                calls.append(block.call())
                _marked(turn, block)
        if paragraph and _text(paragraph):
            texts += [Text(text="\n\n"), *paragraph] if texts else paragraph
    if texts:
        turn["content"] = _content(texts)
    if reasoning := "".join(thoughts):
        turn["reasoning_content"] = reasoning
    if calls:
        turn["tool_calls"] = calls
    return [*results, turn] if texts or not results else results


def _content(texts: Sequence[Text]) -> str | list[Json]:
    """Join the texts. The result is a list of parts if there is text, and any part has `cache_control`."""
    joined = _text(texts)
    for text in texts:
        if joined and text.cache_control is not None:
            return [_marked({"type": "text", "text": each.text}, each) for each in texts]
    return joined


def _marked(target: Json, block: Cacheable) -> Json:
    """Give a message or a part the block's `cache_control`, if it has one, and return it."""
    if block.cache_control is not None:
        target["cache_control"] = block.cache_control
    return target


def _text(texts: Iterable[Text]) -> str:
    return "".join([each.text for each in texts])
