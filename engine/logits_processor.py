"""The part of sampling that depends on a request's earlier tokens: its penalties and its grammar."""

from typing import TYPE_CHECKING

from radixserve.engine.penalties import Penalties

if TYPE_CHECKING:
    from llguidance import LLMatcher


class LogitsProcessor:
    """One request's penalties and grammar matcher. It lives with the request, so it survives preemption.

    The engine hands it each sampled token. After `collect`, it has seen that step's token and no later one.
    """

    def __init__(self, penalties: Penalties | None = None, matcher: "LLMatcher | None" = None) -> None:
        self.penalties, self.matcher = penalties, matcher
        self.complete = False  # whether the grammar allows no more tokens
        # If either of these is set, the last sampled token must not be used.
        self.error = ""  # why the grammar could not be followed
        self.fault: Exception | None = None  # an exception in our own code

    def accept(self, token: int) -> None:
        try:
            if self.penalties:
                self.penalties.accept(token)
            if matcher := self.matcher:
                matcher.consume_token(token)
                if matcher.is_stopped():
                    self.complete, self.error = True, matcher.get_error()
        except Exception as error:
            self.fault = error
