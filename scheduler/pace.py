"""Keeps steps short while a stream waits for them, by cutting prompts into smaller chunks.

Chunking changes no answer, so a clock may decide it.
"""

from radixserve.scheduler.request import ScheduledRequest

# The target for a step. It is half of the longest pause that a stream should see, since it is an estimate.
STEP_SECONDS = 0.25
# This many prompt tokens are nearly free beside reading the weights, and a prompt must always advance.
MIN_TOKENS = 16


class Pace:
    """Measures work as effort. A token's effort is 1 at position 0, and 2 at position `reach`.

    `reach` is the position at which a token's attention takes as much arithmetic as its matmuls.
    """

    def __init__(self, reach: float) -> None:
        self._reach = reach
        self._affordable = 0.0  # the effort that fits in STEP_SECONDS, going by the last step with a prompt
        self._left = 0.0  # the effort that this step can still spend on prompts
        self._least = 0  # the tokens that this step's next prompt gets even if no effort is left

    def observe(self, batch: list[ScheduledRequest], seconds: float) -> None:
        """Learn the machine's speed from a finished step."""
        if not all(each.decodes for each in batch):
            self._affordable = self._effort(batch) * STEP_SECONDS / seconds

    def begin(self, decodes: list[ScheduledRequest]) -> None:
        """Start to plan a step's prompts. Prompts always get at least half of the decodes' effort."""
        effort = self._effort(decodes)
        self._left, self._least = max(self._affordable - effort, effort / 2), MIN_TOKENS

    def take(self, wanted: int, position: int) -> int:
        """How many of the `wanted` tokens of a prompt, from `position` on, the step can afford."""
        price = 1 + (position + wanted / 2) / self._reach
        count = min(wanted, max(int(self._left / price), self._least))
        self._left, self._least = self._left - count * price, 0
        return count

    def _effort(self, batch: list[ScheduledRequest]) -> float:
        """The sum of each request's tokens, times 1 + their mean position / reach."""
        twice_reach = 2 * self._reach
        return sum([(e.end - e.start) * (twice_reach + e.start + e.end) for e in batch]) / twice_reach
