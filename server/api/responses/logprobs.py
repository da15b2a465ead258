"""Picks the log-probabilities of a message's text from those of the whole answer."""

import itertools
from collections import deque
from collections.abc import Callable

from radixserve.server.text.completion import Completion
from radixserve.server.text.logprobs import PackedLogprobs, ScoredToken


class TextLogprobs:
    """Matches an answer's log-probabilities to the text of its messages.

    The answer's tokens also cover reasoning, tool calls, and the markers and spaces between them. Those
    tokens are skipped.
    """

    def __init__(self, token_bytes: Callable[[int], bytes]) -> None:
        self._token_bytes = token_bytes
        self._waiting: deque[ScoredToken] = deque()
        self._uncovered = 0  # bytes of text that the tokens taken so far do not cover

    def add(self, part: Completion) -> None:
        """Queue the part's log-probabilities, except for those of its reasoning."""
        self._waiting += itertools.islice(part.packed_logprobs or (), part.reasoning_tokens, None)

    def seek(self, opening: str) -> None:
        """Skip to the token that begins a message with the text `opening`, ignoring a leading space."""
        text, self._uncovered = opening.encode(), 0
        for skipped, entry in enumerate(self._waiting):
            utf8 = self._token_bytes(entry.token_id)
            token = utf8 if text[:1].isspace() else utf8.lstrip()
            if token and (text.startswith(token) or token.startswith(text)):
                self._waiting = deque(list(self._waiting)[skipped:])
                self._uncovered = len(utf8) - len(token)
                return

    def take(self, text: str) -> PackedLogprobs:
        """Remove and return the entries whose tokens cover `text`, the message's next piece."""
        self._uncovered += len(text.encode())
        taken = PackedLogprobs(self._token_bytes)
        while self._waiting and self._uncovered > 0:
            entry = self._waiting.popleft()
            self._uncovered -= len(self._token_bytes(entry.token_id))
            taken.append(*entry)
        return taken
