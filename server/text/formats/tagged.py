"""Calls between <tool_call> tags, and Qwen's JSON form of them."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

from radixserve.server.text.chat import Tool
from radixserve.server.text.formats.base import CallFormat, Tools
from radixserve.server.text.formats.json_call import read_json_call
from radixserve.server.text.formats.reader import Reader, Step
from radixserve.server.text.formats.values import dump
from radixserve.server.text.grammar.arguments import Arguments
from radixserve.server.text.grammar.lark import Lark, either, quote, without
from radixserve.server.text.grammar.schema import SPACED

OPEN, CLOSE = "<tool_call>", "</tool_call>"


class Tagged(CallFormat):
    markers = (OPEN, CLOSE)
    # The newlines that templates write before a call are no part of the text, and any others are.
    openings: tuple[str, ...] = (f"\n{OPEN}", OPEN)

    @abstractmethod
    def _read_call(self, reader: Reader, tools: Tools) -> Step[bool]:
        """What is between the tags. False if it is no call."""

    @abstractmethod
    def _call_rule(self, lark: Lark, tool: Tool) -> str:
        """What is between the tags."""

    def read(self, reader: Reader, tools: Tools) -> Step[None]:
        opening = yield from reader.until(reader.text, *self.openings)
        while opening:
            reader.mark()
            yield from reader.space()
            if (yield from self._read_call(reader, tools)):
                gap = yield from reader.space()
                while (yield from reader.take(CLOSE, "}")):  # Models often write a brace too many.
                    gap = yield from reader.space()
                if opening := (yield from reader.take(OPEN)):
                    continue
                reader.text(gap if (yield from reader.peek()) else "")
            else:
                reader.text(opening + reader.since_mark())
            opening = yield from reader.until(reader.text, *self.openings)

    def calls_rule(self, lark: Lark, tools: Sequence[Tool], parallel: bool) -> str:
        rest = self._after_opening(lark, tools)
        more = f" ({lark.literal(self.separator, OPEN)} {rest})*" if parallel else ""
        return f"{lark.literal(OPEN)} {rest}{more}"

    def free_rule(self, lark: Lark, tools: Sequence[Tool], parallel: bool) -> str:
        text = lark.terminal(without(OPEN))
        if not tools:
            return text
        call = f"{lark.through(OPEN)} {self._after_opening(lark, tools)}"
        return f"({call})* {text}" if parallel else either([call, text])

    def _after_opening(self, lark: Lark, tools: Sequence[Tool]) -> str:
        return lark.rule(f"{either(self._call_rule(lark, tool) for tool in tools)} {lark.literal(CLOSE)}")


class QwenJson(Tagged):
    signature = r'<tool_call>\s*\{\s*"name"'

    def write(self, name: str, arguments: Mapping[str, Any]) -> str:
        return f"{OPEN}\n{dump({'name': name, 'arguments': arguments})}\n{CLOSE}"

    def _read_call(self, reader: Reader, tools: Tools) -> Step[bool]:
        return read_json_call(reader, None)

    def _call_rule(self, lark: Lark, tool: Tool) -> str:
        arguments = Arguments(tool)
        head, tail = quote(f'\n{{"name": {dump(tool.name)}, "arguments": '), quote("}\n")
        return f"{head} {lark.json(arguments.standalone(arguments.root, SPACED))} {tail}"
