"""Finds stop strings in text that arrives in pieces."""

from collections.abc import Sequence

from radixserve.server.text.completion import Event


class _Search:
    """A Knuth-Morris-Pratt search for one stop string. It never rescans text that it has seen."""

    def __init__(self, stop: str) -> None:
        self.stop = stop
        self.length = 0  # the length of the longest prefix of the stop that the text ends with
        # KMP's failure table, built only as far as it is needed. For each matched length, it has the length
        # of the next longest prefix of the stop that such a text ends with.
        self._fallback = [0, 0]

    def feed(self, piece: str) -> int:
        """Return the offset in `piece` just after the stop, or 0 if the stop is not yet complete."""
        if self.length or self.stop[0] in piece:
            for end, char in enumerate(piece, 1):
                self.length = length = self._extended(self.length, char)
                if length == len(self.stop):
                    return end
                if length == len(self._fallback):
                    self._fallback.append(self._extended(self._fallback[-1], self.stop[length - 1]))
        return 0

    def _extended(self, length: int, char: str) -> int:
        """Return the matched length after `char` follows a match of `length` characters."""
        while length and self.stop[length] != char:
            length = self._fallback[length]
        return length + (self.stop[length] == char)


class StopScanner:
    """Finds stop strings in streamed text, and holds back text that may yet become one.

    The result is the same however the text is split into pieces. With `keep_stop`, the output includes the
    stop string.
    """

    def __init__(self, stops: Sequence[str], keep_stop: bool = False) -> None:
        self.stops, self._keep_stop = stops, keep_stop
        self._first_characters = {stop[0] for stop in stops}
        self._searches = [_Search(stop) for stop in stops]
        self._held = ""
        self.matched: str | None = None
        self.stopped = False

    def feed(self, piece: str) -> str:
        """Add a piece, and return the text that is now known to come before any stop."""
        if not self._held and self._first_characters.isdisjoint(piece):
            return piece
        text = self._held + piece
        # The first stop to be complete wins, as it would if the text came a character at a time.
        if found := [(end, end - each.length) for each in self._searches if (end := each.feed(piece))]:
            held = len(self.release())
            end, start = (held + offset for offset in min(found))
            self.stopped, self.matched = True, text[start:end]
            return text[: end if self._keep_stop else start]
        safe = len(text) - max(each.length for each in self._searches)
        self._held = text[safe:]
        return text[:safe]

    def release(self) -> str:
        """Return the text that is held back, and start the search afresh."""
        held, self._held = self._held, ""
        for each in self._searches:
            each.length = 0
        return held


class EventStopScanner(StopScanner):
    """A StopScanner for parsed events.

    It searches only text and reasoning, so that a stop string never cuts a tool call or matches a header that
    the client does not see.
    """

    _last = Event("text", "")

    def feed_events(self, events: list[Event], last: bool) -> list[Event]:
        """Return the events up to any stop. `last` says that the answer ends with these events."""
        passed = []
        for event in events:
            if self.stopped:
                break
            if event.kind != self._last.kind:
                passed.append(self._last._replace(text=self.release()))
            self._last = event
            passed.append(
                event._replace(text=self.feed(event.text)) if event.kind in ("text", "reasoning") else event
            )
        if last:
            passed.append(self._last._replace(text=self.release()))
        return [event for event in passed if event.text]
