"""A request is a list of tokens, and a count of those computed that keeps catching up."""

from array import array
from collections.abc import Sequence

from radixserve.cache import Lease, RadixKey
from radixserve.engine.step import TokenScore
from radixserve.scheduler.messages import Generate, Output


class Request:
    def __init__(self, spec: Generate, arrival: int) -> None:
        self.spec = spec
        self.arrival = arrival  # the step at which it came
        self.tokens = array("i", spec.prompt + spec.output)
        self.lease: Lease | None = None
        self.scheduled = 0  # tokens given to the engine
        self.confirmed = 0  # tokens that the engine has reported as computed
        self.expected = len(self.tokens)  # its tokens, with those that the engine is still sampling
        self.sampled_row = 0  # the output row of its latest sample
        self.neighbourhood = b""  # sorts it beside the requests that share its slots
        self.cached_tokens: int | None = None  # what it found when first admitted
        # Positions whose logits have yet to score the prompt's next token.
        self.unscored = range(len(spec.prompt) - 1 if spec.score_prompt and not spec.output else 0)
        self._limit = len(spec.prompt) + spec.max_tokens
        # The last token of a full answer is sampled, but never computed.
        self._computable = max(self._limit - 1, len(self.tokens))
        self._unsent = Output(spec.id)

    @property
    def behind(self) -> int:
        """Tokens that could be scheduled now."""
        return min(self.expected, self._computable) - self.scheduled

    def key(self, length: int) -> RadixKey:
        return RadixKey(self.tokens[:length], self.spec.namespace)

    def reusable(self) -> RadixKey:
        """The most that it can take from the cache, which holds no logits."""
        return self.key(self.unscored.start if self.unscored else len(self.tokens) - 1)

    def resume_at(self, length: int) -> None:
        """Forget any step in flight. A sample lost with it is drawn again, and comes out the same."""
        self.scheduled = self.confirmed = length
        self.expected = len(self.tokens)

    def score_prompt(self, scores: Sequence[TokenScore]) -> None:
        self._unsent.prompt_scores += scores
        self.unscored = self.unscored[len(scores) :]

    def append(self, token: int, score: TokenScore | None) -> Output | None:
        """Take a sampled token. Returns what to tell the front end now, if anything."""
        output = self._unsent
        if len(self.tokens) < self._limit:
            self.tokens.append(token)
            output.tokens.append(token)
            if score:
                output.scores.append(score)
        if output.tokens and token in self.spec.stop_ids:
            output.finish = "stop"
        elif len(self.tokens) >= self._limit:
            output.finish = "length"
        elif not self.spec.stream:
            return None
        output.cached_tokens = self.cached_tokens or 0
        self._unsent = Output(self.spec.id)
        return output
