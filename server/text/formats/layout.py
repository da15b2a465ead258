"""How one answer is laid out: its reasoning, then its text and calls."""

import math
from dataclasses import dataclass
from typing import Literal

from radixserve.server.text.chat import Chat
from radixserve.server.text.completion import Event
from radixserve.server.text.formats.base import CallFormat, Tools
from radixserve.server.text.formats.harmony import Harmony, message_rule
from radixserve.server.text.formats.reader import Reader, Step
from radixserve.server.text.grammar.lark import Lark

THINK, END_THINK = "<think>", "</think>"

# Where the prompt leaves off: before any reasoning, at its start, in it, after it, or in the text.
Place = Literal["start", "opened", "reasoning", "closed", "text"]


def place_after(prompt: str, begun: str | None) -> Place:
    """`begun` is the message that the answer continues, if it does."""
    if begun:
        return "reasoning" if begun.rfind(THINK) > begun.rfind(END_THINK) else "text"
    tail = prompt[-64:].rstrip()
    if tail.endswith((THINK, END_THINK)):
        return "opened" if tail.endswith(THINK) else "closed"
    return "start" if begun is None else "text"


@dataclass(frozen=True)
class Layout:
    calls: CallFormat
    parses_calls: bool
    parses_reasoning: bool
    place: Place
    trained: bool  # whether the template knows tools, so that the model knows how to stop calling them

    def parser(self, chat: Chat) -> "Parser | None":
        """None if all of the answer is text."""
        tools = {tool.name: tool for tool in chat.callable} if self.parses_calls else {}
        harmony = isinstance(self.calls, Harmony)
        if not (tools or harmony or self.parses_reasoning):
            return None
        reader = Reader(math.inf if chat.parallel_tool_calls else 1)
        markers = {
            *(self.calls.markers if tools or harmony else ()),
            *((THINK, END_THINK) if self.parses_reasoning else ()),
        }
        return Parser(reader, self._read(reader, tools), markers)

    def rule(self, lark: Lark, answer: str, free: bool) -> str:
        """`answer`, after any reasoning. One that is `free` text has room for the newlines between them."""
        if isinstance(self.calls, Harmony):
            return answer if self.place == "text" else f"({message_rule(lark, 'analysis')})? {answer}"
        if not self.parses_reasoning or self.place in ("closed", "text"):
            return answer
        rest = lark.through(END_THINK) + ("" if free else r' "\n\n"')
        return f"({lark.literal(THINK)} {rest})? {answer}" if self.place == "start" else f"{rest} {answer}"

    def _read(self, reader: Reader, tools: Tools) -> Step[None]:
        if isinstance(self.calls, Harmony):
            yield from self.calls.read(reader, tools, self.parses_reasoning, self.place == "text")
            return
        if self.parses_reasoning and self.place != "text":
            yield from self._read_thinking(reader)
        yield from self.calls.read(reader, tools) if tools else reader.until(reader.text)

    def _read_thinking(self, reader: Reader) -> Step[None]:
        """The newlines that templates write around the tags are dropped."""
        reader.reasoning = self.place in ("opened", "reasoning")
        if self.place != "reasoning":
            gap = yield from reader.space()
            if (yield from reader.take(THINK)):
                reader.reasoning = True
            else:
                reader.unread(gap)
            while reader.reasoning and (yield from reader.take("\n")):
                pass
        if reader.reasoning:
            yield from reader.until(reader.thought, f"\n{END_THINK}", END_THINK)
            reader.reasoning = False
            yield from reader.take("\n\n", "\n")


class Parser:
    """Tells an answer's reasoning, text and calls apart as it comes. It must be shown its `markers`."""

    def __init__(self, reader: Reader, steps: Step[None], markers: set[str]) -> None:
        self._reader, self._steps, self.markers = reader, steps, markers
        next(steps, None)

    @property
    def reasoning(self) -> bool:
        return self._reader.reasoning

    @property
    def full(self) -> bool:
        """Whether a call too many has begun, so that the answer should end."""
        return self._reader.full

    def feed(self, text: str, last: bool = False) -> list[Event]:
        reader = self._reader
        reader.append(text)
        reader.ended = last
        next(self._steps, None)
        events, reader.events = reader.events, []
        return events
