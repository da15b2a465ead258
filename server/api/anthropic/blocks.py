"""Converts Anthropic's messages, which are lists of content blocks, to OpenAI-style chat messages."""

import itertools
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import model_validator
from pydantic_core import PydanticCustomError

from radixserve.server.api.bodies import Cacheable, Fields, Many, string_shorthand, tagged_union
from radixserve.server.api.transport import Json

# Claude Code opens its system prompt with this line. The line differs in each request, so it is removed:
# otherwise nothing after it would ever hit the cache.
BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\n?")


class Text(Cacheable):
    text: str


Texts = Annotated[Many[Annotated[Text, tagged_union(text=Text)]], string_shorthand("text", type="text")]


class Thinking(Cacheable):
    thinking: str = ""  # A redacted_thinking block has no text.


class ToolUse(Cacheable):
    id: str
    name: str
    input: dict[str, Any]

    def call(self) -> Json:
        # The JSON is spaced as models write it, so that its tokens hit the cache.
        function = {"name": self.name, "arguments": json.dumps(self.input, ensure_ascii=False)}
        return {"id": self.id, "type": "function", "function": function}


class ToolResult(Cacheable):
    tool_use_id: str
    content: Texts = []
    is_error: bool = False
    status: Literal["completed", "failed"] = "completed"

    def message(self) -> Json:
        # Templates have no flag for a failure, so the text must say it.
        flag = "Error: " if self.is_error or self.status == "failed" else ""
        content = _content([[Text(text=flag), *self.content]])
        return {"role": "tool", "tool_call_id": self.tool_use_id, "content": content} | _cache_control([self])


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


class Message(Fields):
    role: Literal["user", "assistant", "system"]
    content: Annotated[Many[Block], string_shorthand("text", type="text")]

    @model_validator(mode="after")
    def _blocks_fit_the_role(self) -> Self:
        for block in self.content:
            kind, role = BLOCK_ROLES.get(type(block), ("text", self.role))
            if role != self.role:
                raise PydanticCustomError(
                    "role", "A {kind} block needs the role {role}", {"kind": kind, "role": role}
                )
        return self


def chat_messages(system: Sequence[Text], messages: Sequence[Message]) -> list[Json]:
    """Convert a request's system prompt and messages to chat messages."""
    prompt = [block.model_copy(update={"text": BILLING_LINE.sub("", block.text)}) for block in system]
    chat: list[Json] = []
    if _text(prompt):
        messages = [Message.model_construct(role="system", content=prompt), *messages]
    # Consecutive messages of one role form one turn.
    for role, run in itertools.groupby(messages, lambda message: message.role):
        contents = [message.content for message in run]
        chat += _turn(role, contents)
    return chat


def _turn(role: str, contents: Sequence[Sequence[Block]]) -> Iterator[Json]:
    """Yield one turn's chat messages: one for each tool result, and then one for all the other blocks."""
    blocks = [block for content in contents for block in content]
    results = [block.message() for block in blocks if isinstance(block, ToolResult)]
    yield from results
    turn: Json = {"role": role, "content": _content(contents)}
    turn |= _cache_control(block for block in blocks if isinstance(block, Thinking | ToolUse))
    if reasoning := "".join(block.thinking for block in blocks if isinstance(block, Thinking)):
        turn["reasoning_content"] = reasoning
    if calls := [block.call() for block in blocks if isinstance(block, ToolUse)]:
        turn["tool_calls"] = calls
    if turn["content"] or not results:
        yield turn


def _content(contents: Sequence[Sequence[Block]]) -> str | list[Json]:
    """Join the messages' texts as paragraphs. The result is a list of parts if any has `cache_control`."""
    texts: list[Text] = []
    for content in filter(_text, contents):
        texts += [Text(text="\n\n")] * bool(texts) + [block for block in content if isinstance(block, Text)]
    return (
        [{"type": "text", "text": text.text} | _cache_control([text]) for text in texts]
        if _cache_control(texts)
        else _text(texts)
    )


def _cache_control(blocks: Iterable[Cacheable]) -> Json:
    """Return the last `cache_control` among the blocks, as a field to merge into a message or a part."""
    marks = [block.cache_control for block in blocks if block.cache_control is not None]
    return {"cache_control": marks[-1]} if marks else {}


def _text(blocks: Iterable[Block]) -> str:
    return "".join(block.text for block in blocks if isinstance(block, Text))
