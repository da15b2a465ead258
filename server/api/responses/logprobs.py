"""Picks the log-probabilities of a message's text from those of the whole answer."""

from collections import deque

from radixserve.server.api.openai.replies import logprob_json
from radixserve.server.api.transport import Json
from radixserve.server.text.completion import Completion, TokenLogprob


class TextLogprobs:
    """Matches an answer's log-probabilities to the text of its messages.

    The answer's tokens also cover reasoning, tool calls, and the markers and spaces between them. Those
    tokens are skipped.
    """

    def __init__(self) -> None:
        self._waiting: deque[TokenLogprob] = deque()
        self._uncovered = 0  # bytes of text that the tokens taken so far do not cover

    def add(self, part: Completion) -> None:
        """Queue the part's log-probabilities, except for those of its reasoning."""
        self._waiting += (part.logprobs or [])[part.reasoning_tokens :]

    def seek(self, opening: str) -> None:
        """Skip to the token that begins a message with the text `opening`, ignoring a leading space."""
        text, self._uncovered = opening.encode(), 0
        for skipped, entry in enumerate(self._waiting):
            token = entry.utf8 if text[:1].isspace() else entry.utf8.lstrip()
            if token and (text.startswith(token) or token.startswith(text)):
                self._waiting = deque(list(self._waiting)[skipped:])
                self._uncovered = len(entry.utf8) - len(token)
                return

    def take(self, text: str) -> list[Json]:
        """Remove and format the entries whose tokens cover `text`, the message's next piece."""
        self._uncovered += len(text.encode())
        taken = []
        while self._waiting and self._uncovered > 0:
            entry = self._waiting.popleft()
            self._uncovered -= len(entry.utf8)
            taken.append(logprob_json(entry))
        return taken
