"""Applies masks, penalties and biases to logits.

The result is float32, because in bfloat16 a large bias would round the logits away.
"""

import torch
import triton.language as tl
from torch import Tensor

from radixserve.ops.cuda.kernels import jit, jit_counting

BLOCK = 4096  # tokens for each program, so that even one row spreads over dozens of multiprocessors
CHANGES = 512  # changes applied at a time; most requests have fewer


@jit_counting
def _mask(
    logits: tl.tensor,
    rows: tl.tensor,
    masks: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    VOCAB: tl.constexpr,
    WORDS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Copy the listed rows to `out`, with -inf for masked tokens. Only the first `count` rows have a mask."""
    index, token = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = token < VOCAB
    word = tl.load(masks + index * WORDS + token // 32, token < tl.where(index < count, VOCAB, 0), -1)
    logit = tl.load(logits + tl.load(rows + index).to(tl.int64) * VOCAB + token, inside, 0).to(tl.float32)
    allowed = ((word >> (token % 32)) & 1) == 1
    tl.store(out + index * VOCAB + token, tl.where(allowed, logit, -float("inf")), inside)


@jit
def _change(
    logits: tl.tensor, changes: tl.tensor, starts: tl.tensor, VOCAB: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    """Apply each row's CHANGEs in place. A change is three words: the token, the penalty and the offset."""
    index = tl.program_id(0)
    row, first, end = (
        logits + index.to(tl.int64) * VOCAB,
        tl.load(starts + index),
        tl.load(starts + index + 1),
    )
    while first < end:
        at = first + tl.arange(0, BLOCK)
        token = tl.load(changes + 3 * at, at < end, VOCAB)
        inside = token < VOCAB
        penalty = tl.load(changes + 3 * at + 1, inside, 1).to(tl.float32, bitcast=True)
        offset = tl.load(changes + 3 * at + 2, inside, 0).to(tl.float32, bitcast=True)
        logit = tl.load(row + token, inside, 0)
        tl.store(row + token, tl.where(logit < 0, logit * penalty, logit / penalty) + offset, inside)
        first += BLOCK


def process_logits(logits: Tensor, rows: Tensor, masks: Tensor, changes: Tensor, starts: Tensor) -> Tensor:
    """Ops.process_logits. The arguments after `logits` are a LogitsProcessorBatch's fields, as flat int32."""
    vocab = logits.shape[1]
    out, words = logits.new_empty(len(rows), vocab, dtype=torch.float32), -(-vocab // 32)
    _mask[(len(rows), -(-vocab // BLOCK))](logits, rows, masks, out, len(masks) // words, vocab, words, BLOCK)
    _change[(len(rows),)](out, changes, starts, vocab, CHANGES)
    return out
