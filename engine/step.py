"""What goes into the engine and what comes out, with no tensors. All but guides is plain data."""

import struct
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol, Self

import numpy as np
from numpy.typing import NDArray

from radixserve.engine.logits_processor import LogitsProcessor
from radixserve.ops.batch import Batch, Floats, Ints

SAMPLE = -1
NO_LOGPROBS = -1
SPOILED = -1  # in place of a token, where the logits are not finite

_ROW = struct.Struct("=iiQfiff")  # the fields of Choices
_ROWS = np.dtype(",".join(_ROW.format[1:]))


class Key(Protocol):
    @property
    def namespace(self) -> str | None: ...
    def __bytes__(self) -> bytes: ...


class Order(Protocol):
    """As the cache defines it."""

    @property
    def id(self) -> int: ...
    @property
    def action(self) -> str: ...
    @property
    def key(self) -> Key | None: ...
    @property
    def start(self) -> int: ...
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

    @staticmethod
    def pack(
        target: int = SAMPLE,
        top_logprobs: int | None = None,
        seed: int = 0,
        temperature: float = 0,
        top_k: int = 0,
        top_p: float = 1,
        min_p: float = 0,
    ) -> bytes:
        """One row. A request packs its own once, so that a step need only join them."""
        top = NO_LOGPROBS if top_logprobs is None else top_logprobs
        return _ROW.pack(target, top, seed, temperature, top_k, top_p, min_p)

    @classmethod
    def unpack(cls, rows: bytes) -> Self:
        table = np.frombuffer(rows, _ROWS)
        return cls(*(table[name].copy() for name in _ROWS.names or ()))


@dataclass(slots=True)
class Step:
    """A token id of -1 - r stands for the token that the step before gives its output row r."""

    batch: Batch
    choices: Choices
    orders: Sequence[Order] = ()
    guides: dict[int, LogitsProcessor] = field(default_factory=dict)  # by output row, where there is one


class TokenScore(NamedTuple):
    logprob: float
    top: list[tuple[int, float]]  # likeliest first


class Answer(NamedTuple):
    """To an order for a tier."""

    id: int
    length: int = 0
    tier: str = ""


class TierUsage(NamedTuple):
    """In bytes, which are 0 where the tier does not tell. The counts are since the start."""

    used: int
    capacity: int
    read: int
    written: int
    faults: int  # entries that could not be read or written


@dataclass(slots=True)
class StepResult:
    tokens: list[int]  # for each output row
    scores: dict[int, TokenScore] = field(default_factory=dict)  # by output row, where asked for
    finished_orders: list[int] = field(default_factory=list)  # its copies
    answers: list[Answer] = field(default_factory=list)  # to orders of this step or earlier ones
