"""Converts the input items of the Responses API to chat messages.

A body may have thousands of items, so they are dataclasses, which pydantic builds several times faster than
Fields. Each optional field must then accept None itself.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import Field

from radixserve.server.api.bodies import Many, string_shorthand, tagged_union
from radixserve.server.api.transport import Json


def full_name(namespace: str | None, name: str) -> str:
    """Return the name that the model sees. Templates have no namespaces, so the namespace is a prefix."""
    return f"{namespace}__{name}" if namespace else name


@dataclass(slots=True, kw_only=True)
class Text:
    text: str


@dataclass(slots=True, kw_only=True)
class Refusal:
    text: Annotated[str, Field(alias="refusal")]


Part = Annotated[Text | Refusal, tagged_union(input_text=Text, output_text=Text, text=Text, refusal=Refusal)]
Content = Annotated[Many[Part], string_shorthand("text", type="input_text")]


def _joined(parts: Iterable[Text | Refusal]) -> str:
    return "".join([part.text for part in parts])


@dataclass(slots=True, kw_only=True)
class Message:
    role: Literal["system", "developer", "user", "assistant"]
    content: Content


@dataclass(slots=True, kw_only=True)
class Reasoning:
    content: Many[Text] | None = None
    summary: Many[Text] | None = None


@dataclass(slots=True, kw_only=True)
class Call:
    call_id: str
    name: str
    namespace: str | None = None
    arguments: str

    def call(self) -> Json:
        function = {"name": full_name(self.namespace, self.name), "arguments": self.arguments}
        return {"id": self.call_id, "type": "function", "function": function}


@dataclass(slots=True, kw_only=True)
class CallOutput:
    call_id: str
    output: Content


Item = Annotated[
    Message | Reasoning | Call | CallOutput,
    tagged_union(
        "message", message=Message, reasoning=Reasoning, function_call=Call, function_call_output=CallOutput
    ),
]


def chat_messages(instructions: str | None, items: Iterable[Item]) -> list[Json]:
    """Convert a request's instructions and input to chat messages.

    One answer of the assistant can be several items, but never two messages in a row. Its items must become
    one chat message again, so that the prompt repeats the generated tokens and hits the cache.
    """
    chat: list[Json] = [{"role": "system", "content": instructions}] if instructions else []
    after_message = False
    for item in items:
        if isinstance(item, CallOutput):
            chat.append({"role": "tool", "tool_call_id": item.call_id, "content": _joined(item.output)})
        elif isinstance(item, Message) and (item.role != "assistant" or after_message):
            chat.append({"role": item.role, "content": _joined(item.content)})
        else:
            if not chat or chat[-1]["role"] != "assistant":
                chat.append({"role": "assistant", "content": ""})
            _extend_answer(chat[-1], item)
        after_message = isinstance(item, Message)
    return chat


def _extend_answer(answer: Json, item: Item) -> None:
    if isinstance(item, Call):
        answer.setdefault("tool_calls", []).append(item.call())
    elif isinstance(item, Message):
        answer["content"] += _joined(item.content)
    elif isinstance(item, Reasoning) and (text := _joined(item.content or item.summary or [])):
        answer["reasoning_content"] = answer.get("reasoning_content", "") + text
