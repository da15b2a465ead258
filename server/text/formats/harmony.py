"""gpt-oss's harmony format, in which an answer is a series of messages, each on a channel."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from radixserve.server.text.chat import Tool
from radixserve.server.text.formats.base import ToolCallFormat, Tools
from radixserve.server.text.formats.reader import Parsing, Reader
from radixserve.server.text.formats.values import dump
from radixserve.server.text.grammar.arguments import Arguments
from radixserve.server.text.grammar.lark import Lark, either, without
from radixserve.server.text.grammar.schema import FREE_SPACING

START, CHANNEL, CONSTRAIN, MESSAGE = "<|start|>", "<|channel|>", "<|constrain|>", "<|message|>"
END = "<|end|>"
_ENDS = (END, "<|call|>", "<|return|>")
_OPENINGS = (START, CHANNEL)
_HEADER = re.compile(r"(?:\s*(?:<\|\w+\|>\w*|to=[^\s<]*|json\b|<[|\w]*$))*\s*")


class Harmony(ToolCallFormat):
    signature = r"<\|channel\|>"
    markers = (START, CHANNEL, CONSTRAIN, MESSAGE, *_ENDS)

    def write(self, name: str, arguments: Mapping[str, Any]) -> str:
        return f"{CHANNEL}commentary to=functions.{name} {CONSTRAIN}json{MESSAGE}{dump(arguments)}"

    def read(
        self, reader: Reader, tools: Tools, reasoning: bool = True, continued: bool = False
    ) -> Parsing[None]:
        """Parse the answer's messages.

        Without `reasoning`, the analysis channel is emitted as text. `continued` means that the prompt ends
        inside the final message, so the answer starts without a header.
        """
        end = (yield from reader.stream_until(reader.emit_text, *_ENDS, *_OPENINGS)) if continued else ""
        while (yield from reader.peek()):
            header = end if end in _OPENINGS else (yield from reader.take(*_OPENINGS, " to=", MESSAGE))
            if header and header != MESSAGE:
                rest, end = yield from reader.read_until(MESSAGE, *_ENDS)
                header += rest
                if end != MESSAGE:
                    reader.emit_text(_HEADER.sub("", header, count=1))
                    continue
            if name := _recipient(header, tools):
                reader.emit_call(name)
                end = yield from _read_arguments(reader)
            else:
                reader.reasoning = reasoning and f"{CHANNEL}analysis" in header
                sink = reader.emit_reasoning if reader.reasoning else reader.emit_text
                end = yield from reader.stream_until(sink, *_ENDS, *_OPENINGS)
                reader.reasoning = False

    def calls_rule(self, lark: Lark, tools: Sequence[Tool], parallel: bool) -> str:
        """Match exactly one call, because the token that ends a call also ends the answer."""
        calls = []
        for tool in tools:
            to = f" to=functions.{tool.name}"
            heads = [
                lark.literal(to, CHANNEL, "commentary json", MESSAGE),  # as the template writes it
                lark.literal(CHANNEL, f"commentary{to} ", CONSTRAIN, "json", MESSAGE),  # as the models do
            ]
            calls.append(f"{either(heads)} {Arguments(tool).rule(lark, FREE_SPACING)}")
        return either(calls)

    def auto_rule(self, lark: Lark, tools: Sequence[Tool], parallel: bool) -> str:
        final = self.constrained_rule(lark, _text(lark), tools, parallel)
        return f"({message_rule(lark, 'commentary')})? {final}" if tools else final

    def constrained_rule(self, lark: Lark, answer: str, tools: Sequence[Tool], parallel: bool) -> str:
        final = f"{lark.literal(CHANNEL, 'final', MESSAGE)} {answer}"
        return super().constrained_rule(lark, final, tools, parallel)


class ContinuedHarmony(Harmony):
    """The grammar rules for a prompt that ends inside the final message (continue_final_message)."""

    def calls_rule(self, lark: Lark, tools: Sequence[Tool], parallel: bool) -> str:
        return f"{lark.literal(END, START, 'assistant')} {super().calls_rule(lark, tools, parallel)}"

    def auto_rule(self, lark: Lark, tools: Sequence[Tool], parallel: bool) -> str:
        return _text(lark)

    def constrained_rule(self, lark: Lark, answer: str, tools: Sequence[Tool], parallel: bool) -> str:
        return answer


def message_rule(lark: Lark, channel: str) -> str:
    """Match a message of any text on `channel`, and the start of the next message."""
    header = lark.literal(CHANNEL, channel, MESSAGE)
    return f"{header} {lark.text_through(END)} {lark.literal(START, 'assistant')}"


def _text(lark: Lark) -> str:
    return lark.terminal(without(*_OPENINGS, *_ENDS))


def _recipient(header: str, tools: Tools) -> str:
    """Return the name of the tool that a message's header calls, or "" if it calls none.

    A built-in tool, such as the browser, does not count, because the client cannot run it.
    """
    to = header.partition("to=")[2] if tools else ""
    named = to.removeprefix("functions.")
    known = [name for name in tools if named.startswith((f"{name} ", f"{name}<")) or named == name]
    return max(known, key=len, default=re.split(r"[\s<]", named)[0] if named != to else "")


def _read_arguments(reader: Reader) -> Parsing[str]:
    """Emit a call's arguments, and return the marker that ends its message."""
    yield from reader.read_space()
    if (yield from reader.peek()) == "{":
        yield from reader.stream_value(reader.emit_arguments)
        yield from reader.read_space()
        return (yield from reader.stream_until(reader.emit_text, *_ENDS, *_OPENINGS))
    text, end = yield from reader.read_until(*_ENDS, *_OPENINGS)
    reader.emit_arguments(text or ("{}" if end else ""))
    return end
