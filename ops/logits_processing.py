"""What the logits processors do in a step, as flat arrays, and how to apply that on the host."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from radixserve.ops.batch import Floats, Ints

# A change to one token's logit. The logit is divided by the penalty, or multiplied by it if the logit is
# negative. Then the offset is added.
CHANGE = np.dtype([("token", np.int32), ("penalty", np.float32), ("offset", np.float32)])

# For each value of a mask's byte, what to add to its eight tokens' logits: 0 or -inf. This lookup is several
# times faster than unpacking the bits.
_MASK_OFFSETS = np.where(np.arange(256)[:, None] >> np.arange(8) & 1, 0, -np.inf).astype(np.float32)


@dataclass(slots=True)
class LogitsProcessorBatch:
    """The grammar masks, penalties and biases for some rows of a step's logits."""

    rows: Ints  # the rows of logits to process, those with a mask first
    # [masked rows, words] Token t is allowed if bit t % 32 of word t // 32 is set.
    masks: Ints
    # The CHANGEs of each row in turn, at most one for a token. Tokens past the end of the logits are ignored,
    # because a tokenizer's EOS may lie there.
    changes: NDArray[np.void]
    starts: Ints  # [rows + 1] where each row's changes start, and where the last row's end


def process_on_host(logits: Floats, processors: LogitsProcessorBatch) -> Floats:
    """Ops.process_logits in NumPy, because PyTorch's threads would compete with the CPU kernels' threads."""
    vocab = logits.shape[1]
    out, masks = np.empty((len(processors.rows), vocab), np.float32), processors.masks.view(np.uint8)
    for i, row in enumerate(processors.rows.tolist()):
        if i < len(masks):
            np.add(logits[row], _MASK_OFFSETS.take(masks[i], axis=0).ravel()[:vocab], out=out[i])
        else:
            out[i] = logits[row]
    if len(changes := processors.changes):
        places = np.repeat(np.arange(len(out)) * vocab, np.diff(processors.starts)) + changes["token"]
        if (outside := changes["token"] >= vocab).any():
            places, changes = places[~outside], changes[~outside]
        old, penalty = out.take(places), changes["penalty"]
        out.ravel()[places] = np.where(old < 0, old * penalty, old / penalty) + changes["offset"]
    return out
