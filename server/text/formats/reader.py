"""Lets a parser read streamed text as if it had all of it.

A parser is a generator that calls the Reader's methods with `yield from`. Each method yields until enough
text has arrived to decide, so the events are the same however the text is split. Once the text has ended, no
method yields.
"""

import functools
import re
from collections.abc import Callable, Generator
from typing import TypeVar

from radixserve.server.text.completion import Event, EventKind

T = TypeVar("T")
# A parsing routine. It yields whenever it needs more text, and returns a T.
Parsing = Generator[None, None, T]
# A function that receives text as it is read, such as Reader.emit_text.
Sink = Callable[[str], object]

_NOT_SPACE = re.compile(r"\S")
_STRUCTURE = re.compile(r"""["'{}\[\](),:<]""")
_IN_STRING = {quote: re.compile(rf"[\\{quote}]") for quote in "\"'"}


@functools.cache
def _marker_pattern(markers: tuple[str, ...]) -> re.Pattern[str]:
    """Compile a regex that finds a whole marker, as group 1, or else a partial one at the text's end."""
    beginnings = sorted({marker[:end] for marker in markers for end in range(1, len(marker))})
    whole, begun = ("|".join(map(re.escape, each)) or "(?!)" for each in (markers, beginnings))
    return re.compile(rf"({whole})|(?:{begun})\Z")


class Reader:
    """A parser's input buffer, with a read position, and the list of events that the parser has emitted.

    Once more than `max_calls` calls have begun, `too_many_calls` is set and later events are dropped.
    """

    def __init__(self, max_calls: float) -> None:
        self.events: list[Event] = []
        self.ended = self.too_many_calls = self.reasoning = False
        self._calls_left = max_calls
        self._text, self._position = "", 0
        self._since_mark: list[str] | None = (
            # This has the text that was read after `mark` and has left `_text`. It is None when no mark is
            # set.
            None
        )
        self._mark_position = 0

    def append(self, piece: str) -> None:
        """Add newly generated text, and discard the text that has been read."""
        if self._since_mark is not None:
            self._since_mark.append(self._text[self._mark_position : self._position])
        self._text, self._position, self._mark_position = self._text[self._position :] + piece, 0, 0

    def emit_text(self, text: str) -> None:
        self._emit("text", text)

    def emit_reasoning(self, text: str) -> None:
        self._emit("reasoning", text)

    def emit_arguments(self, text: str) -> None:
        self._emit("arguments", text)

    def emit_call(self, name: str) -> None:
        self._calls_left -= 1
        self._since_mark, self.too_many_calls = None, self._calls_left < 0
        self._emit("call", name)

    def mark(self) -> None:
        """Record what is read from here until the next call is emitted, in case it turns out to be text."""
        self._since_mark, self._mark_position = [], self._position

    def since_mark(self) -> str:
        """Return what was read since `mark`, and clear the mark. Returns "" if no mark is set."""
        kept, self._since_mark = self._since_mark, None
        return "" if kept is None else "".join(kept) + self._text[self._mark_position : self._position]

    def unread(self, text: str) -> None:
        """Put `text` back in front of the unread text. This copies the buffer, so keep it out of loops."""
        self._text, self._position = text + self._text[self._position :], 0

    def peek(self) -> Parsing[str]:
        """Return the next character without consuming it, or "" at the end of the text."""
        while self._position == len(self._text) and not self.ended:
            yield
        return self._text[self._position : self._position + 1]

    def take(self, *options: str) -> Parsing[str]:
        """Consume and return the first of `options` that comes next, or return "" if none does."""
        for option in options:
            while (ahead := self._text[self._position : self._position + len(option)]) != option:
                if self.ended or not option.startswith(ahead):
                    break
                yield
            else:
                return self._advance(self._position + len(option))
        return ""

    def read_space(self) -> Parsing[str]:
        """Consume and return any whitespace."""
        parts: list[str] = []
        yield from self._seek(_NOT_SPACE, parts.append)
        return "".join(parts)

    def stream_until(self, sink: Sink, *markers: str) -> Parsing[str]:
        """Send `sink` the text up to the first marker. Consume and return that marker, or "" at the end."""
        finder = _marker_pattern(markers)
        while True:
            found = finder.search(self._text, self._position)
            marker = found[1] if found else None
            sink(self._advance(found.start() if found and (marker or not self.ended) else len(self._text)))
            if marker or self.ended:
                return self._advance(self._position + len(marker or ""))
            yield

    def read_until(self, *markers: str) -> Parsing[tuple[str, str]]:
        """Like `stream_until`, but return the text as well as the marker."""
        parts: list[str] = []
        marker = yield from self.stream_until(parts.append, *markers)
        return "".join(parts), marker

    def stream_value(self, sink: Sink) -> Parsing[None]:
        """Send `sink` one JSON or Python value, unvalidated. A "<" outside a string ends it early."""
        depth = 0
        while (char := (yield from self._seek(_STRUCTURE, sink))) not in ("", "<"):
            if not depth and char in "}]),:":
                return
            sink(self._advance(self._position + 1))
            if char in _IN_STRING:
                yield from self._stream_string(char, sink)
            elif char in "{[(":
                depth += 1
            elif char in "}])" and not (depth := depth - 1):
                return

    def read_value(self) -> Parsing[str]:
        """Like `stream_value`, but return the value's text, stripped."""
        parts: list[str] = []
        yield from self.stream_value(parts.append)
        return "".join(parts).strip()

    def _stream_string(self, quote: str, sink: Sink) -> Parsing[None]:
        while char := (yield from self._seek(_IN_STRING[quote], sink)):
            sink(self._advance(self._position + 1))
            if char == quote:
                return
            escaped = yield from self.peek()
            sink(self._advance(self._position + len(escaped)))

    def _seek(self, wanted: re.Pattern[str], sink: Sink) -> Parsing[str]:
        """Send `sink` the text up to the next `wanted` character, and return that character unread."""
        while True:
            found = wanted.search(self._text, self._position)
            sink(self._advance(found.start() if found else len(self._text)))
            if found or self.ended:
                return found[0] if found else ""
            yield

    def _advance(self, end: int) -> str:
        start, self._position = self._position, end
        return self._text[start:end]

    def _emit(self, kind: EventKind, text: str) -> None:
        if text and not self.too_many_calls:
            self.events.append(Event(kind, text))
