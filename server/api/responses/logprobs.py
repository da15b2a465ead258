"""Picks the log-probabilities of a message's text from those of the whole answer."""

from collections import deque

from radixserve.server.api.transport import Json
from radixserve.server.text.completion import Completion, TokenLogprob


class TextLogprobs:
    """The answer's tokens also spell reasoning, calls, and the markers and spaces between them."""

    def __init__(self) -> None:
        self._waiting: deque[TokenLogprob] = deque()
        self._uncovered = 0  # bytes of text whose tokens have not been taken

    def add(self, part: Completion) -> None:
        self._waiting += (part.logprobs or [])[part.reasoning_tokens :]

    def seek(self, opening: str) -> None:
        """Skips to the token that begins a message with this text. Its leading space may be left out."""
        text, self._uncovered = opening.encode(), 0
        for skipped, entry in enumerate(self._waiting):
            token = entry.utf8 if text[:1].isspace() else entry.utf8.lstrip()
            if token and (text.startswith(token) or token.startswith(text)):
                self._waiting = deque(list(self._waiting)[skipped:])
                self._uncovered = len(entry.utf8) - len(token)
                return

    def take(self, text: str) -> list[Json]:
        self._uncovered += len(text.encode())
        taken = []
        while self._waiting and self._uncovered > 0:
            entry = self._waiting.popleft()
            self._uncovered -= len(entry.utf8)
            taken.append({**_plain(entry), "top_logprobs": [_plain(other) for other in entry.top]})
        return taken


def _plain(entry: TokenLogprob) -> Json:
    return {"token": entry.token, "logprob": entry.logprob, "bytes": list(entry.utf8)}
