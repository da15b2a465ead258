"""Changes to logits before sampling, as flat arrays, and how to make them on the host."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from radixserve.ops.batch import Floats, Ints

# A token's logit is divided by the penalty, or multiplied if it is negative, and then gains the offset.
CHANGE = np.dtype([("token", np.int32), ("penalty", np.float32), ("offset", np.float32)])

# For each byte of a mask, what its eight tokens gain. Looking it up is several times faster than unpacking.
_GAINS = np.where(np.arange(256)[:, None] >> np.arange(8) & 1, 0, -np.inf).astype(np.float32)


@dataclass(slots=True)
class LogitsProcessorBatch:
    rows: Ints  # those of the logits that change
    # [masked, words] For the first of `rows`. Token t is allowed if word t // 32 has bit t % 32.
    masks: Ints
    # CHANGEs, row by row, and at most one for a token. A tokenizer's EOS may lie past the logits' end.
    changes: NDArray[np.void]
    starts: Ints  # [rows + 1] in `changes`


def edited(logits: Floats, edits: LogitsProcessorBatch) -> Floats:
    """In NumPy, since PyTorch's threads would compete with the kernels'."""
    vocab = logits.shape[1]
    out, masks = np.empty((len(edits.rows), vocab), np.float32), edits.masks.view(np.uint8)
    for i, row in enumerate(edits.rows.tolist()):
        if i < len(masks):
            np.add(logits[row], _GAINS.take(masks[i], axis=0).ravel()[:vocab], out=out[i])
        else:
            out[i] = logits[row]
    if len(changes := edits.changes):
        places = np.repeat(np.arange(len(out)) * vocab, np.diff(edits.starts)) + changes["token"]
        if (outside := changes["token"] >= vocab).any():
            places, changes = places[~outside], changes[~outside]
        old, penalty = out.take(places), changes["penalty"]
        out.ravel()[places] = np.where(old < 0, old * penalty, old / penalty) + changes["offset"]
    return out
