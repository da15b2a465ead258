"""Rewrites what a chat template would refuse or silently drop into what it can show."""

import itertools
import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from radixserve.server.text.chat import Tool
from radixserve.server.text.conversation import Message
from radixserve.server.text.formats.base import CallFormat

SYSTEM_ROLES = ("system", "developer")
TOOLS_PROMPT = """\
You can call these functions:
{tools}

To call one, write:
{example}

Its result comes back between <tool_response> tags. If you need no function, just answer."""


def one_system_message(messages: list[Message]) -> list[Message]:
    """Those at the start become one. A later one becomes the user's, so that the prefix stays cached."""
    first = list(itertools.takewhile(lambda message: message["role"] in SYSTEM_ROLES, messages))
    rest = _as_user(messages[len(first) :], SYSTEM_ROLES, "\n\n")
    return [_joined(first, first[0]["role"], "\n\n"), *rest] if first else rest


def in_turns(messages: list[Message]) -> list[Message]:
    """A speaker's plain messages in a row become one, and the user speaks first."""
    result: list[Message] = []
    for (role, calls), group in itertools.groupby(messages, lambda m: (m["role"], "tool_calls" in m)):
        if role == "assistant" and all(each["role"] in SYSTEM_ROLES for each in result[-1:]):
            result.append({"role": "user", "content": ""})
        run = list(group)
        result += run if calls or role == "tool" else [_joined(run, role, "\n\n")]
    return result


def tools_in_system_prompt(messages: list[Message], tools: Sequence[Any], calls: CallFormat) -> list[Message]:
    prompt = TOOLS_PROMPT.format(
        tools="\n".join(json.dumps(tool, ensure_ascii=False) for tool in tools),
        example=calls.write("function_name", {"argument_name": "value"}),
    )
    if messages[0]["role"] not in SYSTEM_ROLES:
        return [{"role": "system", "content": prompt}, *messages]
    return [{**messages[0], "content": f"{messages[0]['content']}\n\n{prompt}"}, *messages[1:]]


def calls_as_text(messages: list[Message], calls: CallFormat) -> list[Message]:
    def written(message: Message) -> Message:
        if message["role"] == "tool":
            return {"role": "tool", "content": f"<tool_response>\n{message['content']}\n</tool_response>"}
        if "tool_calls" not in message:
            return message
        texts = [message["content"], *(calls.write(**call["function"]) for call in message["tool_calls"])]
        rest = {name: value for name, value in message.items() if name != "tool_calls"}
        return {**rest, "content": calls.separator.join(filter(None, texts))}

    return _as_user(list(map(written, messages)), ("tool",), "\n")


def one_call_a_message(messages: list[Message]) -> list[Message]:
    """Each call is followed by its own result, since such templates tell results apart by order alone."""
    split: list[Message] = []
    waiting: dict[Any, Message] = {}
    for message in messages:
        if message["role"] == "tool":
            call_id = message.get("tool_call_id")
            if waiting:
                split.append(waiting.pop(call_id if call_id in waiting else next(iter(waiting))))
            split.append(message)
            continue
        split += waiting.values()
        waiting = {}
        for i, call in enumerate(message.get("tool_calls", ())):
            rest = {"role": "assistant", "content": ""} if i else message
            waiting[i if call["id"] in waiting else call["id"]] = {**rest, "tool_calls": [call]}
        split += [] if waiting else [message]
    return [*split, *waiting.values()]


def text_as_analysis(messages: list[Message]) -> list[Message]:
    """Beside a call, gpt-oss's template shows text or reasoning, both as analysis, and refuses the two."""
    return [
        {**message, "content": "", "thinking": f"{message['thinking']}\n\n{message['content']}"}
        if "tool_calls" in message and message["content"] and message.get("thinking")
        else message
        for message in messages
    ]


def printable(tool: Tool) -> Tool:
    """gpt-oss's template takes it that there is a description, and that a choice's default is a string."""

    def spelled(schema: Any) -> Any:
        choice = isinstance(schema, Mapping) and (schema.get("enum") or schema.get("oneOf"))
        if choice and not isinstance(schema.get("default", ""), str):
            return {**schema, "default": json.dumps(schema["default"])}
        return schema

    parameters = dict(tool.parameters or {})
    if isinstance(known := parameters.get("properties"), Mapping):
        parameters["properties"] = {name: spelled(schema) for name, schema in known.items()}
    return replace(tool, description=tool.description or "", parameters=parameters)


def _as_user(messages: list[Message], roles: Sequence[str], separator: str) -> list[Message]:
    """Messages of `roles` join the user's beside them: some templates insist that speakers take turns."""
    result: list[Message] = []
    for _, group in itertools.groupby(messages, lambda message: message["role"] in ("user", *roles)):
        run = list(group)
        result += [_joined(run, "user", separator)] if any(each["role"] in roles for each in run) else run
    return result


def _joined(messages: list[Message], role: str, separator: str) -> Message:
    return {**messages[0], "role": role, "content": separator.join(each["content"] for each in messages)}
