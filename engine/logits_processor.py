"""The part of sampling that follows a request from token to token."""

from typing import TYPE_CHECKING

from radixserve.engine.penalties import Penalties

if TYPE_CHECKING:
    from llguidance import LLMatcher


class LogitsProcessor:
    """It lives on the host, with its request, so it outlasts preemption and there is nothing to free.

    The engine gives it each token as it learns of it: after `collect`, it has had that step's and no later.
    """

    def __init__(self, penalties: Penalties | None = None, matcher: "LLMatcher | None" = None) -> None:
        self.penalties, self.matcher = penalties, matcher
        self.complete = False  # whether the grammar can take no more
        self.error = ""  # If there is one, the last token is not to be used.
        self.fault: Exception | None = None  # The same, but the request did nothing wrong.

    def take(self, token: int) -> None:
        try:
            if self.penalties:
                self.penalties.take(token)
            if matcher := self.matcher:
                matcher.consume_token(token)
                if matcher.is_stopped():
                    self.complete, self.error = True, matcher.get_error()
        except Exception as error:
            self.fault = error
