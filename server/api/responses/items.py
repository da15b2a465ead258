"""Converts the input items of the Responses API to chat messages."""

from collections.abc import Iterable
from typing import Annotated, Literal

from pydantic import Field

from radixserve.server.api.bodies import Fields, Many, string_shorthand, tagged_union
from radixserve.server.api.transport import Json


def full_name(namespace: str | None, name: str) -> str:
    """Return the name that the model sees. Templates have no namespaces, so the namespace is a prefix."""
    return f"{namespace}__{name}" if namespace else name


class Text(Fields):
    text: str


class Refusal(Fields):
    text: str = Field(alias="refusal")


Part = Annotated[Text | Refusal, tagged_union(input_text=Text, output_text=Text, text=Text, refusal=Refusal)]
Content = Annotated[Many[Part], string_shorthand("text", type="input_text")]


def _joined(parts: Iterable[Text | Refusal]) -> str:
    return "".join(part.text for part in parts)


class Message(Fields):
    role: Literal["system", "developer", "user", "assistant"]
    content: Content


class Reasoning(Fields):
    content: Many[Text] = []
    summary: Many[Text] = []


class Call(Fields):
    call_id: str
    name: str
    namespace: str | None = None
    arguments: str

    def call(self) -> Json:
        function = {"name": full_name(self.namespace, self.name), "arguments": self.arguments}
        return {"id": self.call_id, "type": "function", "function": function}


class CallOutput(Fields):
    call_id: str
    output: Content


Item = Annotated[
    Message | Reasoning | Call | CallOutput,
    tagged_union(
        "message", message=Message, reasoning=Reasoning, function_call=Call, function_call_output=CallOutput
    ),
]


def chat_messages(instructions: str | None, items: Iterable[Item]) -> list[Json]:
    turns: list[list[Item]] = []
    if instructions:
        turns.append([Message.model_validate({"role": "system", "content": instructions})])
    for item in items:
        if turns and _same_answer(turns[-1][-1], item):
            turns[-1].append(item)
        else:
            turns.append([item])
    return [_message(turn) for turn in turns]


def _role(item: Item) -> str:
    return item.role if isinstance(item, Message) else "tool" if isinstance(item, CallOutput) else "assistant"


def _same_answer(last: Item, item: Item) -> bool:
    """Whether `item` belongs to the same assistant answer as `last`, the item before it.

    One answer can be several items, but never two messages in a row. Its items must become one chat message
    again, so that the prompt repeats the generated tokens and hits the cache.
    """
    both_messages = isinstance(last, Message) and isinstance(item, Message)
    return _role(last) == _role(item) == "assistant" and not both_messages


def _message(turn: list[Item]) -> Json:
    if isinstance(first := turn[0], CallOutput):
        return {"role": "tool", "tool_call_id": first.call_id, "content": _joined(first.output)}
    text = "".join(_joined(item.content) for item in turn if isinstance(item, Message))
    message: Json = {"role": _role(first), "content": text}
    if reasoning := "".join(_joined(i.content or i.summary) for i in turn if isinstance(i, Reasoning)):
        message["reasoning_content"] = reasoning
    if calls := [item.call() for item in turn if isinstance(item, Call)]:
        message["tool_calls"] = calls
    return message
