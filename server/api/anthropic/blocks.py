"""Brings Anthropic's messages, which are lists of blocks, to chat messages."""

import itertools
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import model_validator
from pydantic_core import PydanticCustomError

from radixserve.server.api.bodies import Fields, Many, by_type, text_as
from radixserve.server.api.transport import Json

# Claude Code opens its system prompt with this line. It differs in each request, so nothing after it
# would ever be found in the cache.
BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\n?")


class Text(Fields):
    text: str


Texts = Annotated[Many[Annotated[Text, by_type(text=Text)]], text_as("text", type="text")]


class Thinking(Fields):
    thinking: str = ""  # A redacted block has none.


class ToolUse(Fields):
    id: str
    name: str
    input: dict[str, Any]

    def call(self) -> Json:
        # Spaced as models write it, so that the cache has these tokens.
        function = {"name": self.name, "arguments": json.dumps(self.input, ensure_ascii=False)}
        return {"id": self.id, "type": "function", "function": function}


class ToolResult(Fields):
    tool_use_id: str
    content: Texts = []
    is_error: bool = False
    status: Literal["completed", "failed"] = "completed"

    def message(self) -> Json:
        # Templates have no flag for a failure, so the text must say it.
        flag = "Error: " if self.is_error or self.status == "failed" else ""
        return {"role": "tool", "tool_call_id": self.tool_use_id, "content": flag + _text(self.content)}


Block = Annotated[
    Text | Thinking | ToolUse | ToolResult,
    by_type(
        text=Text, thinking=Thinking, redacted_thinking=Thinking, tool_use=ToolUse, tool_result=ToolResult
    ),
]
OWNERS = {
    Thinking: ("thinking", "assistant"),
    ToolUse: ("tool_use", "assistant"),
    ToolResult: ("tool_result", "user"),
}


class Message(Fields):
    role: Literal["user", "assistant", "system"]
    content: Annotated[Many[Block], text_as("text", type="text")]

    @model_validator(mode="after")
    def _blocks_fit_the_role(self) -> Self:
        for block in self.content:
            kind, role = OWNERS.get(type(block), ("text", self.role))
            if role != self.role:
                raise PydanticCustomError(
                    "role", "A {kind} block needs the role {role}", {"kind": kind, "role": role}
                )
        return self


def chat_messages(system: Sequence[Text], messages: Sequence[Message]) -> list[Json]:
    prompt = "".join(BILLING_LINE.sub("", block.text) for block in system)
    chat: list[Json] = []
    if prompt:
        messages = [Message.model_construct(role="system", content=[Text(text=prompt)]), *messages]
    # Messages of one role in a row are one turn.
    for role, run in itertools.groupby(messages, lambda message: message.role):
        contents = [message.content for message in run]
        chat += _turn(role, contents)
    return chat


def _turn(role: str, contents: Sequence[Sequence[Block]]) -> Iterator[Json]:
    blocks = [block for content in contents for block in content]
    results = [block.message() for block in blocks if isinstance(block, ToolResult)]
    yield from results
    turn: Json = {"role": role, "content": "\n\n".join(filter(None, map(_text, contents)))}
    if reasoning := "".join(block.thinking for block in blocks if isinstance(block, Thinking)):
        turn["reasoning_content"] = reasoning
    if calls := [block.call() for block in blocks if isinstance(block, ToolUse)]:
        turn["tool_calls"] = calls
    if turn["content"] or not results:
        yield turn


def _text(blocks: Iterable[Block]) -> str:
    return "".join(block.text for block in blocks if isinstance(block, Text))
