"""Finds stop strings in text that arrives in pieces."""

from collections.abc import Sequence

from radixserve.server.text.completion import Event


class StopScanner:
    """Holds back text that may yet become a stop string. Any split of a text gives the same result."""

    def __init__(self, stops: Sequence[str], keep: bool = False) -> None:
        self.stops, self._keep = stops, keep
        self._openings = {stop[0] for stop in stops}
        self._held = ""
        self.matched: str | None = None
        self.stopped = False

    def feed(self, piece: str) -> str:
        """The text that is now known to come before any stop."""
        if not self._held and self._openings.isdisjoint(piece):
            return piece
        text = self._held + piece
        # The first stop to be complete wins, as it would if the text came a character at a time.
        found = [(at + len(stop), at) for stop in self.stops if (at := text.find(stop)) >= 0]
        if found:
            end, start = min(found)
            self.stopped, self.matched, self._held = True, text[start:end], ""
            return text[: end if self._keep else start]
        safe = min((_partial_start(text, stop) for stop in self.stops), default=len(text))
        self._held = text[safe:]
        return text[:safe]

    def release(self) -> str:
        """What is still held when the text ends."""
        held, self._held = self._held, ""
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


def _partial_start(text: str, stop: str) -> int:
    """Where the longest ending of `text` that begins `stop` starts."""
    at = max(len(text) - len(stop), -1)
    while (at := text.find(stop[0], at + 1)) >= 0:
        if stop.startswith(text[at:]):
            return at
    return len(text)
