"""What a forward pass reads, as flat arrays."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int32]
Floats = NDArray[np.float32]


@dataclass(slots=True)
class SlotTable:
    """Where one group of layers keeps each sequence's tokens."""

    # Sequence s has position p in slots[starts[s] + p], this step's tokens included. What lies between
    # sequences is undefined, and all of it may change once the step has been submitted.
    slots: Ints
    starts: Ints  # [sequences]
    # [sequences] How many leading slots each has in common with the one before. Sequences that share
    # a prefix are neighbours, so this describes every shared-prefix group, nested ones included.
    # With windows, it holds wherever both sequences' windows reach.
    shared: Ints


@dataclass(slots=True)
class StateTable:
    """Where recurrent layers keep each sequence's state."""

    # [sequences] Read before its first token and written after its last. A sequence that starts at
    # position 0 starts from zeros, whatever this holds.
    own: Ints
    saves: Ints  # [tokens] Where to put a copy of the state as it is after this token, or -1.


@dataclass(slots=True)
class Batch:
    """The tokens of one step, sequence by sequence, and in order within each."""

    token_ids: Ints  # [tokens]
    positions: Ints  # [tokens]
    sequences: Ints  # [tokens]
    outputs: Ints  # the tokens whose logits are wanted, ascending
    tables: dict[str, SlotTable]  # by pool
    states: StateTable | None = None


@dataclass(slots=True)
class Sampling:
    """How to choose a token for each row of logits. Filters apply in the order of the fields."""

    temperature: Floats  # 0 takes the likeliest token
    top_k: Ints  # 0 keeps all
    top_p: Floats
    min_p: Floats
    draws: NDArray[np.float64]  # in [0, 1): a point in the kept tokens' distribution, in id order
