"""What the front end and the scheduler tell each other."""

from collections.abc import Sequence
from typing import Literal

from msgspec import Struct

from radixserve.cache.base import Explanation, PoolUsage
from radixserve.cache.picture import Box
from radixserve.engine.step import TierUsage, TokenScore

FinishReason = Literal["stop", "length", "abort"]


class Generate(Struct, tag=True):
    """Sent again with the `output` so far, a request goes on with the tokens it would have had."""

    id: int
    prompt: list[int]
    max_tokens: int  # `output` included
    output: list[int] = []
    seed: int = 0
    temperature: float = 0
    top_k: int = 0
    top_p: float = 1
    min_p: float = 0
    stop_ids: list[int] = []
    top_logprobs: int | None = None  # None for no log-probabilities at all
    score_prompt: bool = False
    score_from: int = 0  # Tokens up to this one are not scored, so those before it can come from the cache.
    namespace: str | None = None
    stream: bool = True  # if not, the front end is woken only at the end
    # The first two count the tokens of the output, and the third those of the prompt too.
    presence_penalty: float = 0
    frequency_penalty: float = 0
    repetition_penalty: float = 1
    logit_bias: dict[int, float] = {}
    min_tokens: int = 0  # to sample before any of `stop_ids` can be
    # For llguidance, and known to compile. Once it is complete, the request ends with the reason "stop".
    grammar: str | None = None
    boundaries: list[int] = []  # lengths at which later prompts are likely to part from this one
    pins: dict[int, float] = {}  # lengths of prefixes to keep, and for how many seconds

    @property
    def weight(self) -> int:
        """The memory that it takes before it has any output, as a number of prompt tokens."""
        scored = len(self.prompt) - self.score_from if self.score_prompt else 0
        tokens = len(self.prompt) + len(self.stop_ids) + scored * (self.top_logprobs or 0)
        return tokens + 4 * len(self.logit_bias) + len(self.grammar or "") // 32


class Abort(Struct, tag=True):
    id: int
    report: bool = False  # whether to send a last Output


class Flush(Struct, tag=True):
    id: int


class Explain(Struct, tag=True):
    id: int
    tokens: list[int]  # those that a request could take from the cache
    namespace: str | None = None


class Inspect(Struct, tag=True):
    id: int
    picture: bool = False


class Quit(Struct, tag=True):
    """The process ends, once the tiers have written what they were given."""


class Output(Struct, tag=True, array_like=True, gc=False):
    """A request's tokens since its last Output."""

    id: int
    cached_tokens: int = 0
    tokens: list[int] = []
    finish: FinishReason | None = None
    scores: Sequence[TokenScore] = ()
    prompt_scores: Sequence[TokenScore] = ()  # of the tokens after `score_from`, in the first Output
    error: str | None = None  # why it cannot go on; it has then finished
    fault: bool = False  # whether that is our fault, and not the request's


class Flushed(Struct, tag=True, array_like=True):
    id: int
    flushed: bool


class Explained(Struct, tag=True, array_like=True):
    id: int
    pools: Explanation
    stored: int  # tokens that a request would have after loading from a tier, or 0
    tier: str
    lacks: str  # the pool that can keep a request from resuming within its match, if any


class Histogram(Struct):
    counts: list[int]  # up to each of stats.BOUNDS, and past the last
    seconds: float = 0


class Snapshot(Struct, tag=True, array_like=True):
    """Counts are since the start."""

    id: int
    running: int
    waiting: int
    counts: dict[str, int]
    cached: dict[str, int]  # prompt tokens, by tier
    finished: dict[str, int]  # requests, by reason
    latencies: dict[str, Histogram]
    pools: dict[str, PoolUsage]
    tiers: dict[str, TierUsage]
    picture: list[Box]


class Ready(Struct, tag=True):
    """What the front end must know to send only requests that can run."""

    vocab: int
    context: int
    native_context: int  # the model's own
    pool_slots: int
    eos_ids: list[int]
    wants_boundaries: bool = False


class Failed(Struct, tag=True):
    message: str


Command = Generate | Abort | Flush | Explain | Inspect
Reply = Output | Flushed | Explained | Snapshot
