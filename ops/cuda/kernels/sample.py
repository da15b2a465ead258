"""Samples a batch with mixed settings, with one program for each row and no sort.

A token's *odds* are its probability divided by the likeliest token's, and its *level* is their logarithm.
Each of top-k, top-p and min-p comes down to a *floor*: the lowest level that is kept.
"""

import torch
import triton.language as tl
from torch import Tensor

from radixserve.ops.cuda.kernels import jit, power_of_2

# 16 logits for each thread. One multiprocessor reads a whole row, so it needs many loads in flight.
BLOCK = 8192
LOWEST = tl.constexpr(-64.0)  # No random draw can reach a token below this level.
INFINITY = tl.constexpr(float("inf"))


@jit
def _levels(
    row: tl.tensor, token: tl.tensor, top: tl.tensor, scale: tl.tensor, VOCAB: tl.constexpr
) -> tl.tensor:
    return (tl.load(row + token, token < VOCAB, -INFINITY).to(tl.float32) - top) * scale


@jit
def _tally(
    row: tl.tensor,
    top: tl.tensor,
    scale: tl.tensor,
    floor: tl.tensor,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """The count, total odds and lowest level of the tokens that `floor` keeps, and the next level below."""
    count, odds = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.float32)
    above, below = tl.zeros((BLOCK,), tl.float32), tl.full((BLOCK,), -INFINITY, tl.float32)
    for first in range(0, VOCAB, BLOCK):
        level = _levels(row, first + tl.arange(0, BLOCK), top, scale, VOCAB)
        kept = level >= floor
        count += kept.to(tl.float32)
        odds += tl.where(kept, tl.exp(level), 0)
        above = tl.where(kept & (level < above), level, above)
        below = tl.where((level < floor) & (level > below), level, below)
    return tl.sum(count), tl.sum(odds), tl.min(above), tl.max(below)


@jit
def _highest_floor(
    row: tl.tensor,
    top: tl.tensor,
    scale: tl.tensor,
    low: tl.tensor,
    count_over: tl.tensor,
    odds_over: tl.tensor,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """The highest floor from `low` up whose kept tokens exceed `count_over` in number or `odds_over` in odds.

    This is a bisection whose bounds snap to levels that tokens really have, so it takes about ten passes.
    """
    high = tl.zeros((), tl.float32)
    while low < high:
        middle = (low + high) / 2
        count, odds, above, below = _tally(
            row, top, scale, tl.where(middle > low, middle, high), VOCAB, BLOCK
        )
        enough = (count > count_over) | (odds > odds_over)
        low, high = tl.where(enough, above, low), tl.where(enough, high, below)
    return low


@jit
def _sample(
    logits: tl.tensor,
    temperatures: tl.tensor,
    top_ks: tl.tensor,
    top_ps: tl.tensor,
    min_ps: tl.tensor,
    draws: tl.tensor,
    out: tl.tensor,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    index, lane = tl.program_id(0), tl.arange(0, BLOCK)
    row = logits + index.to(tl.int64) * VOCAB
    best, best_token = tl.full((BLOCK,), -INFINITY, tl.float32), tl.zeros((BLOCK,), tl.int32)
    for first in range(0, VOCAB, BLOCK):
        logit = _levels(row, first + lane, 0.0, 1.0, VOCAB)
        logit = tl.where(logit == logit, logit, INFINITY)  # Comparisons would pass over a NaN.
        best_token = tl.where(logit > best, first + lane, best_token)
        best = tl.where(logit > best, logit, best)
    top = tl.max(best)
    chosen = tl.min(tl.where(best == top, best_token, VOCAB - 1))

    temperature = tl.load(temperatures + index)
    if (temperature > 0) & (tl.abs(top) < INFINITY):
        scale, floor = 1 / temperature, tl.full((), LOWEST, tl.float32)
        top_k, top_p = tl.load(top_ks + index).to(tl.float32), tl.load(top_ps + index)
        if top_k > 0:
            floor = _highest_floor(row, top, scale, floor, top_k - 1, INFINITY, VOCAB, BLOCK)
        if top_p < 1:
            count, odds, _, _ = _tally(row, top, scale, floor, VOCAB, BLOCK)
            # top_p is a share of exactly top_k tokens' odds, so leave out further tokens that tie with the
            # last.
            odds -= tl.where(top_k > 0, tl.maximum(count - top_k, 0), 0) * tl.exp(floor)
            floor = _highest_floor(row, top, scale, floor, INFINITY, top_p * odds, VOCAB, BLOCK)
        floor = tl.maximum(floor, tl.log(tl.load(min_ps + index)))

        _, total, _, _ = _tally(row, top, scale, floor, VOCAB, BLOCK)
        left, start = tl.load(draws + index) * total, 0
        # Take the last kept token that the draw reaches, so that rounding can never pick a filtered token.
        while (left >= 0) & (start < VOCAB):
            level = _levels(row, start + lane, top, scale, VOCAB)
            weights = tl.where(level >= floor, tl.exp(level), 0)
            last = tl.max(tl.where((weights > 0) & (tl.cumsum(weights) - weights <= left), start + lane, -1))
            chosen = tl.where(last >= 0, last, chosen)
            left, start = left - tl.sum(weights), start + BLOCK
    tl.store(out + index, chosen)


def sample(logits: Tensor, settings: list[Tensor]) -> Tensor:
    """Ops.sample for logits of [rows, vocab]. `settings` are the fields of a Sampling, with float32 draws."""
    rows, vocab = logits.shape
    out = logits.new_empty(rows, dtype=torch.int32)
    _sample[(rows,)](logits, *settings, out, vocab, min(power_of_2(vocab), BLOCK), num_warps=16)
    return out
