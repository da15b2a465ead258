"""What goes into the engine and what comes out: plain data, with no tensors."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from radixserve.ops.batch import Batch, Floats, Ints

SAMPLE = -1
NO_LOGPROBS = -1


class Order(Protocol):
    """Slots to copy within a pool."""

    @property
    def id(self) -> int: ...
    @property
    def pool(self) -> str: ...
    @property
    def source(self) -> Ints: ...
    @property
    def target(self) -> Ints: ...


@dataclass(slots=True)
class Choices:
    """What to do with each output row's logits."""

    targets: Ints  # the next token where it is known already, or SAMPLE
    top_logprobs: Ints  # how many alternatives to report, or NO_LOGPROBS
    seeds: NDArray[np.uint64]
    temperature: Floats
    top_k: Ints
    top_p: Floats
    min_p: Floats


@dataclass(slots=True)
class Step:
    """A token id of -1 - r stands for the token that the step before gives its output row r."""

    batch: Batch
    choices: Choices
    orders: Sequence[Order] = ()


class TokenScore(NamedTuple):
    logprob: float
    top: list[tuple[int, float]]  # likeliest first


@dataclass(slots=True)
class StepResult:
    tokens: list[int]  # for each output row
    scores: dict[int, TokenScore] = field(default_factory=dict)  # by output row, where asked for
    finished_orders: list[int] = field(default_factory=list)
