"""A mixture of experts. Launches depend on the number of tokens alone, and every sum has a fixed order."""

import torch
import triton.language as tl
from torch import Tensor

from radixserve.ops.cuda.kernels import INTERPRETED, jit_counting, power_of_2
from radixserve.ops.cuda.kernels.activation import sigmoid
from radixserve.ops.cuda.kernels.product import Routes, product
from radixserve.ops.specs import Experts

TOKENS = 64 if INTERPRETED else 1  # for each program that routes or combines
GROUP_PAIRS, COMBINE_COLUMNS = 2048, 512

LOWEST, TAKEN = tl.constexpr(-3e38), tl.constexpr(-float("inf"))


@jit_counting
def _route(
    logits: tl.tensor,
    experts: tl.tensor,
    weights: tl.tensor,
    count: tl.tensor,
    WEIGHTING: tl.constexpr,
    STRIDE: tl.constexpr,
    EXPERTS: tl.constexpr,
    PADDED_EXPERTS: tl.constexpr,
    CHOSEN: tl.constexpr,
    PADDED_CHOSEN: tl.constexpr,
    TOKENS: tl.constexpr,
) -> None:
    token, each = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)[:, None], tl.arange(0, PADDED_EXPERTS)
    real, rank = each[None, :] < EXPERTS, tl.arange(0, PADDED_CHOSEN)[None, :]
    scores = tl.load(logits + token * STRIDE + each[None, :], (token < count) & real, 0).to(tl.float32)
    # NaN becomes LOWEST too. So whatever the logits, a token's experts are real and distinct.
    scores = tl.where(real, tl.where(scores > LOWEST, scores, LOWEST), TAKEN)
    top = tl.max(scores, 1)[:, None]
    total = tl.sum(tl.exp(scores - top), 1)[:, None]

    picks = tl.zeros((TOKENS, PADDED_CHOSEN), tl.int32)
    levels = tl.full((TOKENS, PADDED_CHOSEN), TAKEN, tl.float32)
    for nth in range(CHOSEN):
        best = tl.max(scores, 1)[:, None]
        pick = tl.min(tl.where(scores == best, each[None, :], EXPERTS - 1), 1)[:, None]
        scores = tl.where(each[None, :] == pick, TAKEN, scores)
        picks, levels = tl.where(rank == nth, pick, picks), tl.where(rank == nth, best, levels)
    if WEIGHTING == "sigmoid":
        shares = sigmoid(levels)
    else:
        shares = tl.exp(levels - top)
        shares /= total if WEIGHTING == "softmax" else tl.sum(shares, 1)[:, None]
    pair, stored = token * CHOSEN + rank, (token < count) & (rank < CHOSEN)
    tl.store(experts + pair, picks, stored)
    tl.store(weights + pair, shares, stored)


@jit_counting
def _group(
    experts: tl.tensor,
    members: tl.tensor,
    counts: tl.tensor,
    count: tl.tensor,
    CHOSEN: tl.constexpr,
    PAIRS: tl.constexpr,
) -> None:
    """Each expert looks through all pairs for its own, which takes no atomics and nothing zeroed."""
    expert, found = tl.program_id(0), 0
    for first in range(0, count * CHOSEN, PAIRS):
        pair = first + tl.arange(0, PAIRS)
        mine = (tl.load(experts + pair, pair < count * CHOSEN, -1) == expert).to(tl.int32)
        tl.store(members + expert * count + found + tl.cumsum(mine) - 1, pair, mine > 0)
        found += tl.sum(mine)
    tl.store(counts + expert, found)


@jit_counting
def _combine(
    results: tl.tensor,
    weights: tl.tensor,
    shared: tl.tensor,
    logits: tl.tensor,  # if the shared expert has a gate
    residual: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    STRIDE: tl.constexpr,
    EXPERTS: tl.constexpr,
    CHOSEN: tl.constexpr,
    WIDTH: tl.constexpr,
    TOKENS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    token = (tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)[:, None]).to(tl.int64)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    at, inside = token * WIDTH + column, (token < count) & (column < WIDTH)
    y = tl.zeros((TOKENS, COLUMNS), tl.float32)
    if shared is not None:
        y = tl.load(shared + at, inside, 0).to(tl.float32)
        if logits is not None:
            y *= sigmoid(tl.load(logits + token * STRIDE + EXPERTS, token < count, 0).to(tl.float32))
    for rank in tl.static_range(CHOSEN):
        result = tl.load(results + (token * CHOSEN + rank) * WIDTH + column, inside, 0).to(tl.float32)
        if weights is not None:
            result *= tl.load(weights + token * CHOSEN + rank, token < count, 0)
        y += result
    if residual is not None:
        y += tl.load(residual + at, inside, 0).to(tl.float32)
    tl.store(out + at, y, inside)


def _routed(logits: Tensor, e: Experts) -> tuple[Routes, Tensor]:
    """With each pair's weight."""
    tokens = len(logits)
    picks, weights = (logits.new_empty(tokens, e.chosen, dtype=kind) for kind in (torch.int32, torch.float32))
    _route[(-(-tokens // TOKENS),)](
        logits, picks, weights, tokens, e.weighting, logits.stride(0), e.count, power_of_2(e.count), e.chosen,
        power_of_2(e.chosen), TOKENS, num_warps=1,
    )  # fmt: skip
    if tokens == 1:
        return Routes(picks, None, None), weights
    members, counts = picks.new_empty(e.count, tokens), picks.new_empty(e.count)
    _group[(e.count,)](picks, members, counts, tokens, e.chosen, GROUP_PAIRS, num_warps=8)
    return Routes(picks, members, counts), weights


def mix_experts(
    x: Tensor, logits: Tensor, e: Experts, shared: Tensor | None, residual: Tensor | None
) -> Tensor:
    (tokens, width), out = x.shape, x.new_empty(x.shape)
    if not tokens:
        return out
    routes, weights = _routed(logits, e)
    before, after = (weights, None) if e.weighting == "sigmoid" else (None, weights)
    results = product(product(x, e.gate_up, routes=routes, factors=before), e.down, routes=routes)
    _combine[-(-tokens // TOKENS), -(-width // COMBINE_COLUMNS)](
        results, after, shared, logits if logits.shape[1] > e.count else None, residual, out, tokens,
        logits.stride(0), e.count, e.chosen, width, TOKENS, COMBINE_COLUMNS, num_warps=2,
    )  # fmt: skip
    return out
