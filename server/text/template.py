"""Renders a chat in the model's own template, and knows the formats that the template teaches."""

import re
from collections.abc import Callable
from typing import Any

from jinja2 import TemplateSyntaxError

from radixserve.errors import LoadError, RequestError
from radixserve.server.text import rewrites
from radixserve.server.text.chat import Chat, Tool
from radixserve.server.text.conversation import Message, plain_messages
from radixserve.server.text.formats.base import CallFormat
from radixserve.server.text.formats.harmony import BegunHarmony, Harmony
from radixserve.server.text.formats.layout import END_THINK, THINK, Layout, place_after
from radixserve.server.text.formats.llama import LlamaJson, LlamaPython
from radixserve.server.text.formats.names import CALL_PARSERS, REASONING_PARSERS
from radixserve.server.text.formats.qwen_xml import QwenXml
from radixserve.server.text.formats.tagged import QwenJson

# In the order in which their signatures are tried.
FORMATS: dict[str, CallFormat] = {
    "gpt-oss": Harmony(),
    "qwen3_coder": QwenXml(),
    "qwen": QwenJson(),
    "pythonic": LlamaPython(),
    "llama3": LlamaJson(),
}
HARMONY_EFFORTS = {"none": "low", "minimal": "low", "xhigh": "high", "max": "high"}
MAX_ERROR_LENGTH = 400

_USER = {"role": "user", "content": "Hi"}


class Template:
    """`apply` runs the template. Its `reserved` arguments are not a request's to set.

    What the template can show is found by trying it, once. The rest is rewritten into what it can.
    """

    def __init__(
        self, source: str, apply: Callable[..., Any], reserved: set[str], calls: str, reasoning: str
    ) -> None:
        self._source, self._apply, self._reserved = source, apply, reserved
        tools = [_describe(Tool(name="probe_tool", description="probe_description"))]
        listing, one, two = (self._probe(_called(count), tools) for count in range(3))
        shown = (name for name, each in FORMATS.items() if re.search(each.signature, one + source))
        named = CALL_PARSERS.get(calls) or ("gpt-oss" if reasoning == "gpt-oss" else next(shown, None))
        self.calls = FORMATS[named or "qwen"]
        self._harmony = named == "gpt-oss"
        self._parses_calls = calls != "none"
        thinks = self._harmony or THINK in source or END_THINK in source
        self.parses_reasoning = reasoning in REASONING_PARSERS or (reasoning == "auto" and thinks)
        # A template's own way with tools is of no use if we cannot read the calls that it teaches.
        usable = bool(named) or calls == "none"
        self._lists_tools = usable and "probe_description" in listing
        self._shows_calls = usable and "probe_key0" in one
        self._shows_many_calls = "probe_key1" in two
        later = [_USER, {"role": "assistant", "content": "Hi"}, {"role": "system", "content": "probe"}, _USER]
        self._shows_later_system = "probe" in self._probe(later)
        self._wants_turns = bool(self._probe([_USER])) and not self._probe([_USER, _USER])

    def render(self, chat: Chat) -> str:
        if not self._source:
            raise RequestError(
                "The model has no chat template. Use completions, or --chat-template.", "messages"
            )
        messages, options = self._messages(chat), self._options(chat)
        try:
            return str(self._apply(messages, **options))
        except Exception as error:  # A template is a program, and fails like one on what it does not expect.
            cause = str(error)[:MAX_ERROR_LENGTH]
            raise RequestError(f"The chat template refused the messages: {cause}", "messages") from error

    def layout(self, chat: Chat, prompt: str) -> Layout:
        """Of the answer to `chat`, which was rendered as `prompt`."""
        begun = plain_messages(chat.messages[-1:], "system")[0] if chat.continue_final_message else {}
        calls, place = self.calls, place_after(prompt, begun.get("content"))
        if self._harmony:
            calls, place = (BegunHarmony(), "text") if begun else (calls, "start")
        return Layout(calls, self._parses_calls, self.parses_reasoning, place, self._lists_tools)

    def _messages(self, chat: Chat) -> list[Message]:
        messages = plain_messages(chat.messages, "developer" if "developer" in self._source else "system")
        if chat.continue_final_message and (
            messages[-1]["role"] != "assistant" or "tool_calls" in messages[-1]
        ):
            raise RequestError(
                "continue_final_message needs a last message from the assistant, without tool calls.",
                "continue_final_message",
            )
        if not self._shows_later_system:
            messages = rewrites.one_system_message(messages)
        if self._wants_turns:
            messages = rewrites.in_turns(messages)
        if chat.tools and not self._lists_tools:
            tools = [_describe(tool)["function"] for tool in chat.tools]
            messages = rewrites.tools_in_system_prompt(messages, tools, self.calls)
        if not self._shows_calls:
            return rewrites.calls_as_text(messages, self.calls)
        if not self._shows_many_calls:
            messages = rewrites.one_call_a_message(messages)
        return rewrites.text_as_analysis(messages) if self._harmony else messages

    def _options(self, chat: Chat) -> dict[str, Any]:
        if taken := [name for name in chat.template_kwargs if name in self._reserved]:
            raise RequestError(
                f"chat_template_kwargs cannot set {taken[0]}, only the template's own variables.",
                "chat_template_kwargs",
            )
        options: dict[str, Any] = {
            "add_generation_prompt": chat.add_generation_prompt and not chat.continue_final_message,
            "continue_final_message": chat.continue_final_message,
        }
        if chat.tools and self._lists_tools:
            tools = map(rewrites.printable, chat.tools) if self._harmony else chat.tools
            options["tools"] = list(map(_describe, tools))
        if effort := chat.reasoning_effort:
            options["enable_thinking"] = effort != "none"
            options["reasoning_effort"] = HARMONY_EFFORTS.get(effort, effort) if self._harmony else effort
        return {**options, **chat.template_kwargs}

    def _probe(self, messages: list[Any], tools: list[Any] | None = None) -> str:
        """The rendering, or nothing if the template refuses."""
        try:
            return str(self._apply(messages, tools=tools, add_generation_prompt=True)) if self._source else ""
        except TemplateSyntaxError as error:
            raise LoadError(f"Line {error.lineno} of the chat template is invalid: {error}") from error
        except Exception:
            return ""


def _describe(tool: Tool) -> dict[str, Any]:
    function = {
        "name": tool.name,
        **({} if tool.description is None else {"description": tool.description}),
        "parameters": tool.parameters or {"type": "object", "properties": {}},
    }
    return {"type": "function", "function": function}


def _called(count: int) -> list[Any]:
    """A conversation with so many calls in one message."""
    functions = [{"name": "probe_tool", "arguments": {f"probe_key{i}": "x"}} for i in range(count)]
    calls = [{"id": f"probecal{i}", "type": "function", "function": each} for i, each in enumerate(functions)]
    results = [{"role": "tool", "tool_call_id": call["id"], "content": "x"} for call in calls]
    return [_USER, {"role": "assistant", "content": "", "tool_calls": calls}, *results] if count else [_USER]
