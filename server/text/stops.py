"""Finds stop strings in text that arrives in pieces."""

from collections.abc import Sequence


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


def _partial_start(text: str, stop: str) -> int:
    """Where the longest ending of `text` that begins `stop` starts."""
    at = max(len(text) - len(stop), -1)
    while (at := text.find(stop[0], at + 1)) >= 0:
        if stop.startswith(text[at:]):
            return at
    return len(text)
