"""Keeps steps short while a stream waits for them. Chunking changes no answer, so a clock may decide it."""

# Half of the longest pause that a stream should see, since a step's time is only an estimate.
STEP_SECONDS = 0.25
# So few tokens are nearly free beside reading the weights, and a prompt must always get on.
MIN_TOKENS = 16


class Pace:
    """Effort is counted in tokens at position 0. One at position `reach` costs double, for its attention."""

    def __init__(self, reach: float) -> None:
        self._reach = reach
        self._affordable = self._left = 0.0
        self._least = 0

    def effort(self, tokens: int, positions: float) -> float:
        """Of tokens whose positions have this sum."""
        return tokens + positions / self._reach

    def learn(self, effort: float, seconds: float) -> None:
        self._affordable = effort * STEP_SECONDS / seconds

    def begin(self, decoding: float) -> None:
        """Start on a step's prompts. Where decoding alone takes too long, they get half as much again."""
        self._left, self._least = max(self._affordable - decoding, decoding / 2), MIN_TOKENS

    def take(self, wanted: int, position: int) -> int:
        """How many of a prompt's tokens the step can afford, from this position on."""
        price = self.effort(1, position + wanted / 2)
        count = min(wanted, max(int(self._left / price), self._least))
        self._left, self._least = self._left - count * price, 0
        return count
