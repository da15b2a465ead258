"""Lets a parser read text that is still being written, as if it had all of it.

A parser is a generator. Each step here yields until enough text has come to decide, so any split of a
text gives the same events. Once the text has ended, no step yields.
"""

import functools
import re
from collections.abc import Callable, Generator
from typing import Literal, TypeVar

from radixserve.server.text.completion import Event

T = TypeVar("T")
Step = Generator[None, None, T]
Sink = Callable[[str], object]

_NOT_SPACE = re.compile(r"\S")
_STRUCTURE = re.compile(r"""["'{}\[\](),:<]""")
_IN_STRING = {quote: re.compile(rf"[\\{quote}]") for quote in "\"'"}


@functools.cache
def _finder(markers: tuple[str, ...]) -> re.Pattern[str]:
    """Finds a marker, as group 1, or else the beginning of one at the end of the text."""
    beginnings = sorted({marker[:end] for marker in markers for end in range(1, len(marker))})
    whole, begun = ("|".join(map(re.escape, each)) or "(?!)" for each in (markers, beginnings))
    return re.compile(rf"({whole})|(?:{begun})\Z")


class Reader:
    """It is `full` once a call too many begins, and then gives no more events."""

    def __init__(self, most_calls: float) -> None:
        self.events: list[Event] = []
        self.ended = self.full = self.reasoning = False
        self._calls_left = most_calls
        self._text, self._at = "", 0
        self._kept: list[str] | None = None  # what was read since `mark`, before `_text[_marked:]`
        self._marked = 0

    def append(self, piece: str) -> None:
        if self._kept is not None:
            self._kept.append(self._text[self._marked : self._at])
        self._text, self._at, self._marked = self._text[self._at :] + piece, 0, 0

    def text(self, text: str) -> None:
        self._emit("text", text)

    def thought(self, text: str) -> None:
        self._emit("reasoning", text)

    def arguments(self, text: str) -> None:
        self._emit("arguments", text)

    def call(self, name: str) -> None:
        self._calls_left -= 1
        self._kept, self.full = None, self._calls_left < 0
        self._emit("call", name)

    def mark(self) -> None:
        """Keep what is read from here to the next call, in case it turns out to be text."""
        self._kept, self._marked = [], self._at

    def since_mark(self) -> str:
        kept, self._kept = self._kept, None
        return "" if kept is None else "".join(kept) + self._text[self._marked : self._at]

    def unread(self, text: str) -> None:
        """It copies all that is unread, so it is not for loops."""
        self._text, self._at = text + self._text[self._at :], 0

    def peek(self) -> Step[str]:
        """The next character, or "" at the end."""
        while self._at == len(self._text) and not self.ended:
            yield
        return self._text[self._at : self._at + 1]

    def take(self, *options: str) -> Step[str]:
        """The first of `options` that comes next, or "" if none does."""
        for option in options:
            while (ahead := self._text[self._at : self._at + len(option)]) != option:
                if self.ended or not option.startswith(ahead):
                    break
                yield
            else:
                return self._advance(self._at + len(option))
        return ""

    def space(self) -> Step[str]:
        parts: list[str] = []
        yield from self._seek(_NOT_SPACE, parts.append)
        return "".join(parts)

    def until(self, sink: Sink, *markers: str) -> Step[str]:
        """Passes on the text before the first marker, and takes that. It is "" if the text ends first."""
        finder = _finder(markers)
        while True:
            found = finder.search(self._text, self._at)
            marker = found[1] if found else None
            sink(self._advance(found.start() if found and (marker or not self.ended) else len(self._text)))
            if marker or self.ended:
                return self._advance(self._at + len(marker or ""))
            yield

    def field(self, *markers: str) -> Step[tuple[str, str]]:
        """The text before the first marker, and the marker."""
        parts: list[str] = []
        marker = yield from self.until(parts.append, *markers)
        return "".join(parts), marker

    def value(self, sink: Sink) -> Step[None]:
        """Passes on one value of JSON or Python, unchecked. A tag outside any string ends it early."""
        depth = 0
        while (char := (yield from self._seek(_STRUCTURE, sink))) not in ("", "<"):
            if not depth and char in "}]),:":
                return
            sink(self._advance(self._at + 1))
            if char in _IN_STRING:
                yield from self._string(char, sink)
            elif char in "{[(":
                depth += 1
            elif char in "}])" and not (depth := depth - 1):
                return

    def whole_value(self) -> Step[str]:
        parts: list[str] = []
        yield from self.value(parts.append)
        return "".join(parts).strip()

    def _string(self, quote: str, sink: Sink) -> Step[None]:
        while char := (yield from self._seek(_IN_STRING[quote], sink)):
            sink(self._advance(self._at + 1))
            if char == quote:
                return
            escaped = yield from self.peek()
            sink(self._advance(self._at + len(escaped)))

    def _seek(self, wanted: re.Pattern[str], sink: Sink) -> Step[str]:
        """Passes on the text before the next wanted character, which stays unread."""
        while True:
            found = wanted.search(self._text, self._at)
            sink(self._advance(found.start() if found else len(self._text)))
            if found or self.ended:
                return found[0] if found else ""
            yield

    def _advance(self, end: int) -> str:
        start, self._at = self._at, end
        return self._text[start:end]

    def _emit(self, kind: Literal["reasoning", "text", "call", "arguments"], text: str) -> None:
        if text and not self.full:
            self.events.append(Event(kind, text))
