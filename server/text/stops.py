"""Finds stop strings in text that arrives in pieces."""

from collections.abc import Sequence

from radixserve.server.text.completion import Event


class _Search:
    """Knuth, Morris and Pratt's search for one stop. It never goes back over the text that is held."""

    def __init__(self, stop: str) -> None:
        self.stop = stop
        self.length = 0  # of the longest beginning of the stop that the text ends with
        # For each length reached so far, the next longest beginning that such a text ends with.
        self._shorter = [0, 0]

    def feed(self, piece: str) -> int:
        """The offset in `piece` after the stop, or 0 if it is not yet complete."""
        if self.length or self.stop[0] in piece:
            for end, char in enumerate(piece, 1):
                self.length = length = self._extended(self.length, char)
                if length == len(self.stop):
                    return end
                if length == len(self._shorter):
                    self._shorter.append(self._extended(self._shorter[-1], self.stop[length - 1]))
        return 0

    def _extended(self, length: int, char: str) -> int:
        while length and self.stop[length] != char:
            length = self._shorter[length]
        return length + (self.stop[length] == char)


class StopScanner:
    """Holds back text that may yet become a stop string. Any split of a text gives the same result."""

    def __init__(self, stops: Sequence[str], keep: bool = False) -> None:
        self.stops, self._keep = stops, keep
        self._openings = {stop[0] for stop in stops}
        self._searches = [_Search(stop) for stop in stops]
        self._held = ""
        self.matched: str | None = None
        self.stopped = False

    def feed(self, piece: str) -> str:
        """The text that is now known to come before any stop."""
        if not self._held and self._openings.isdisjoint(piece):
            return piece
        text = self._held + piece
        # The first stop to be complete wins, as it would if the text came a character at a time.
        if found := [(end, end - each.length) for each in self._searches if (end := each.feed(piece))]:
            held = len(self.release())
            end, start = (held + offset for offset in min(found))
            self.stopped, self.matched = True, text[start:end]
            return text[: end if self._keep else start]
        safe = len(text) - max(each.length for each in self._searches)
        self._held = text[safe:]
        return text[:safe]

    def release(self) -> str:
        """What is still held when the text ends."""
        held, self._held = self._held, ""
        for each in self._searches:
            each.length = 0
        return held


class EventStops(StopScanner):
    """Looks only at text and reasoning, so that no stop cuts a tool call or matches a hidden header."""

    _last = Event("text", "")

    def feed_events(self, events: list[Event], last: bool) -> list[Event]:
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
