"""gpt-oss's harmony: an answer is a series of messages, each on a channel."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from radixserve.server.text.chat import Tool
from radixserve.server.text.formats.base import CallFormat, Tools
from radixserve.server.text.formats.reader import Reader, Step
from radixserve.server.text.formats.values import dump
from radixserve.server.text.grammar.arguments import Arguments
from radixserve.server.text.grammar.lark import Lark, either, without
from radixserve.server.text.grammar.schema import BOUNDED

START, CHANNEL, CONSTRAIN, MESSAGE = "<|start|>", "<|channel|>", "<|constrain|>", "<|message|>"
END = "<|end|>"
_ENDS = (END, "<|call|>", "<|return|>")
_OPENINGS = (START, CHANNEL)
_HEADER = re.compile(r"(?:\s*(?:<\|\w+\|>\w*|to=[^\s<]*|json\b|<[|\w]*$))*\s*")


class Harmony(CallFormat):
    signature = r"<\|channel\|>"
    markers = (START, CHANNEL, CONSTRAIN, MESSAGE, *_ENDS)

    def write(self, name: str, arguments: Mapping[str, Any]) -> str:
        return f"{CHANNEL}commentary to=functions.{name} {CONSTRAIN}json{MESSAGE}{dump(arguments)}"

    def read(self, reader: Reader, tools: Tools, reasoning: bool = True, begun: bool = False) -> Step[None]:
        """Without `reasoning`, analysis is text. If the prompt has `begun` the final message, it goes on."""
        end = (yield from reader.until(reader.text, *_ENDS, *_OPENINGS)) if begun else ""
        while (yield from reader.peek()):
            header = end if end in _OPENINGS else (yield from reader.take(*_OPENINGS, " to=", MESSAGE))
            if header and header != MESSAGE:
                rest, end = yield from reader.field(MESSAGE, *_ENDS)
                header += rest
                if end != MESSAGE:
                    reader.text(_HEADER.sub("", header, count=1))
                    continue
            if name := _recipient(header, tools):
                reader.call(name)
                end = yield from _read_arguments(reader)
            else:
                reader.reasoning = reasoning and f"{CHANNEL}analysis" in header
                sink = reader.thought if reader.reasoning else reader.text
                end = yield from reader.until(sink, *_ENDS, *_OPENINGS)
                reader.reasoning = False

    def calls_rule(self, lark: Lark, tools: Sequence[Tool], parallel: bool) -> str:
        """One call: the token that ends it also ends the answer."""
        calls = []
        for tool in tools:
            arguments, to = Arguments(tool), f" to=functions.{tool.name}"
            heads = [
                lark.literal(to, CHANNEL, "commentary json", MESSAGE),  # as the template writes it
                lark.literal(CHANNEL, f"commentary{to} ", CONSTRAIN, "json", MESSAGE),  # as the models do
            ]
            calls.append(f"{either(heads)} {lark.json(arguments.standalone(arguments.root, BOUNDED))}")
        return either(calls)

    def free_rule(self, lark: Lark, tools: Sequence[Tool], parallel: bool) -> str:
        final = self.constrained_rule(lark, _text(lark), tools, parallel)
        return f"({message_rule(lark, 'commentary')})? {final}" if tools else final

    def constrained_rule(self, lark: Lark, answer: str, tools: Sequence[Tool], parallel: bool) -> str:
        final = f"{lark.literal(CHANNEL, 'final', MESSAGE)} {answer}"
        return super().constrained_rule(lark, final, tools, parallel)


class BegunHarmony(Harmony):
    """Where the prompt ends inside the final message."""

    def calls_rule(self, lark: Lark, tools: Sequence[Tool], parallel: bool) -> str:
        return f"{lark.literal(END, START, 'assistant')} {super().calls_rule(lark, tools, parallel)}"

    def free_rule(self, lark: Lark, tools: Sequence[Tool], parallel: bool) -> str:
        return _text(lark)

    def constrained_rule(self, lark: Lark, answer: str, tools: Sequence[Tool], parallel: bool) -> str:
        return answer


def message_rule(lark: Lark, channel: str) -> str:
    """A message of any text, and the start of the next."""
    return f"{lark.literal(CHANNEL, channel, MESSAGE)} {lark.through(END)} {lark.literal(START, 'assistant')}"


def _text(lark: Lark) -> str:
    return lark.terminal(without(*_OPENINGS, *_ENDS))


def _recipient(header: str, tools: Tools) -> str:
    """The tool that a message calls. A built-in one, such as the browser, is not the client's to run."""
    to = header.partition("to=")[2] if tools else ""
    named = to.removeprefix("functions.")
    known = [name for name in tools if named.startswith((f"{name} ", f"{name}<")) or named == name]
    return max(known, key=len, default=re.split(r"[\s<]", named)[0] if named != to else "")


def _read_arguments(reader: Reader) -> Step[str]:
    yield from reader.space()
    if (yield from reader.peek()) == "{":
        yield from reader.value(reader.arguments)
        yield from reader.space()
        return (yield from reader.until(reader.text, *_ENDS, *_OPENINGS))
    text, end = yield from reader.field(*_ENDS, *_OPENINGS)
    reader.arguments(text or ("{}" if end else ""))
    return end
