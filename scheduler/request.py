"""A request is a list of tokens, and a count of those computed that keeps catching up."""

import copy
import logging
import secrets
from array import array
from collections.abc import Iterable, Sequence
from time import monotonic
from typing import TYPE_CHECKING, Self

from msgspec.structs import replace

from radixserve.cache import Lease, Lookup, RadixKey
from radixserve.engine.logits_processor import LogitsProcessor
from radixserve.engine.penalties import Penalties, has_penalties
from radixserve.engine.step import SAMPLE, Choices, TokenScore
from radixserve.scheduler.messages import FinishReason, Generate, Output

if TYPE_CHECKING:
    from llguidance import LLMatcher

log = logging.getLogger(__name__)


def failure(request_id: int, error: Exception) -> Output:
    """The end of a request whose own code has raised."""
    log.error("A request failed.", exc_info=error)
    message = f"Sampling failed with a {type(error).__name__}. The server's log tells more."
    return Output(request_id, finish="stop", error=message, fault=True)


class Request:
    def __init__(self, spec: Generate, arrival: int) -> None:
        self.spec = spec
        self.arrival = arrival  # the step at which it came
        self.arrived = monotonic()
        self.tokens = array("i", spec.prompt + spec.output)
        self.lease: Lease | None = None
        self.lookup = Lookup()
        self.pins = sorted(spec.pins.items(), reverse=True)  # those yet to be placed
        self.refused_pins = 0
        self.scheduled = 0  # tokens given to the engine
        self.confirmed = 0  # tokens that the engine has reported as computed
        self.resumed = 0  # tokens that it took from the cache when it was last admitted
        self.expected = len(self.tokens)  # its tokens, with those that the engine is still sampling
        self.sampled_row = 0  # the output row of its latest sample
        self.neighbourhood = b""  # sorts it beside the requests that share its slots
        self.placed = False  # whether the batch is sorted by that
        self.cached_tokens: int | None = None  # what it found when first admitted
        self.loaded = "", 0  # the tier that some of that came from, and how much
        self.counted = False  # whether the statistics know of its admission
        # Positions whose logits have yet to score the prompt's next token.
        self.unscored = range(
            spec.score_from, len(spec.prompt) - 1 if spec.score_prompt and not spec.output else 0
        )
        self.choice = Choices.pack(
            SAMPLE, spec.top_logprobs, spec.seed, spec.temperature, spec.top_k, spec.top_p, spec.min_p
        )
        self.likely_cached = 0  # while it waits: what the cache held when it last looked
        self.prompt_length = len(spec.prompt)
        self.guide = self._plain_guide()
        self.restarted = self.isolated = False
        self._left = spec.max_tokens - len(spec.output)
        # The last token of a full answer is sampled, but never computed.
        self.computable = len(self.tokens) + max(self._left - 1, 0)
        self._reusable = self.key(0)
        self._unsent: list[int] = []
        self._scores: list[TokenScore] = []
        self._prompt_scores: list[TokenScore] = []

    @property
    def behind(self) -> int:
        """Tokens that could be scheduled now."""
        return min(self.expected, self.computable) - self.scheduled

    def key(self, length: int) -> RadixKey:
        return RadixKey(self.tokens[:length], self.spec.namespace)

    def reusable(self) -> RadixKey:
        """The most that it can take from the cache, which holds no logits."""
        length = self.unscored.start if self.unscored else len(self.tokens) - 1
        if len(self._reusable.token_ids) != length:
            self._reusable = self.key(length)
        return self._reusable

    def resume_at(self, length: int) -> None:
        self.scheduled = self.confirmed = self.resumed = length
        self.expected = len(self.tokens)

    def follow(self, matcher: "LLMatcher", eos_ids: Iterable[int]) -> None:
        """From now on, keep to a matcher that is at its grammar's start."""
        spec, output = self.spec, self.tokens[self.prompt_length :].tolist()
        if output:
            matcher.consume_tokens(output)
        ignored = set(eos_ids).difference(spec.stop_ids)  # Any EOS would end the grammar.
        penalties = Penalties(spec, output, ignored) if ignored or has_penalties(spec) else None
        self.guide = LogitsProcessor(penalties, matcher)

    def restart(self) -> Self:
        """A successor, to follow a new matcher, that a step in flight knows nothing of."""
        successor = copy.copy(self)
        successor.restarted, successor.placed = True, False
        return successor

    def isolate(self) -> Self:
        """A successor that shares no prefix with any other request."""
        successor = self.restart()
        successor.spec = replace(self.spec, namespace=secrets.token_hex(), pins={})
        successor.isolated, successor.pins, successor.lookup = True, [], Lookup()
        successor.guide, successor._reusable = self._plain_guide(), successor.key(0)
        return successor

    def fail(self, error: str) -> Output:
        return Output(self.spec.id, self.cached_tokens or 0, finish="stop", error=error)

    def score_prompt(self, scores: Sequence[TokenScore]) -> None:
        self._prompt_scores += scores
        self.unscored = self.unscored[len(scores) :]

    def append(self, token: int, score: TokenScore | None) -> Output | None:
        """Take a sampled token. Returns what to tell the front end now, if anything."""
        spec, unsent, guide = self.spec, self._unsent, self.guide
        if guide and guide.fault:
            return failure(spec.id, guide.fault)
        if guide and guide.error:
            reason = guide.error.splitlines()[0]
            return self.fail(f"The grammar could not be followed ({reason}). Simplify it.")
        finish: FinishReason | None = None
        if self._left > 0:
            self.tokens.append(token)
            unsent.append(token)
            if score:
                self._scores.append(score)
        self._left -= 1
        if (token in spec.stop_ids or (guide and guide.complete)) and unsent:
            finish = "stop"
        elif self._left <= 0:
            finish = "length"
        elif not spec.stream:
            return None
        return self.report(finish)

    def report(self, finish: FinishReason | None) -> Output:
        """All that the front end has yet to hear."""
        output, self._unsent = Output(self.spec.id, self.cached_tokens or 0, self._unsent, finish), []
        if self.spec.top_logprobs is not None:
            output.scores, output.prompt_scores = self._scores, self._prompt_scores
            self._scores, self._prompt_scores = [], []
        return output

    def _plain_guide(self) -> LogitsProcessor | None:
        """With a grammar, it comes with the matcher."""
        if self.spec.grammar is not None or not has_penalties(self.spec):
            return None
        return LogitsProcessor(Penalties(self.spec, self.tokens[self.prompt_length :].tolist(), ()))
