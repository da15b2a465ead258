"""The matmuls that cuBLAS cannot do: those with quantized weights, and the grouped matmul of an MoE.

A program multiplies some rows of a weight by a tile of tokens. The weight is the left operand, because tensor
cores take that operand from registers, where it is decoded, and let the right one be as narrow as 16 tokens.
"""

import functools
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from radixserve.ops.cuda.kernels import INTERPRETED, dot, jit, jit_counting, power_of_2
from radixserve.ops.cuda.kernels.activation import gated
from radixserve.ops.cuda.kernels.quantized import PIECE_BYTES, SHORTFALL, SPAN, decode_fp8, decode_mxfp4
from radixserve.ops.specs import Packed


class Tile(NamedTuple):
    tokens: int
    rows: int
    warps: int
    shared_bytes: int


# A matmul of few tokens is bound by memory, and needs many programs that each prefetch far ahead. One of many
# tokens needs the largest tile of which two fit a multiprocessor, so that one decodes while the other
# multiplies.
TILES = [Tile(16, 64, 4, 50 << 10), Tile(64, 64, 4, 72 << 10), Tile(128, 128, 8, 96 << 10)]
DEPTH = 64  # inputs that a program takes in one step of its loop
MIN_STAGES = 3  # With two stages, a step's loads would start only as the step before ends.
INTERPRETED_ROWS = 256


class Routes(NamedTuple):
    """Where an MoE sends its tokens.

    A *pair* is a token with one of its experts. Token t's pairs are numbered from t * top_k.
    """

    experts: Tensor  # [tokens, top_k]: each pair's expert
    members: Tensor | None  # [experts, tokens]: each expert's pairs. If None, each pair is its own tile.
    counts: Tensor | None  # [experts]: how many pairs each expert has


@jit
def _routed_tile(
    tile: tl.tensor,
    experts: tl.tensor,
    members: tl.tensor,
    counts: tl.tensor,
    count: tl.tensor,
    EXPERTS: tl.constexpr,
    PADDED_EXPERTS: tl.constexpr,
    TOKENS: tl.constexpr,
) -> tl.tensor:
    """A tile's expert, its pairs, and how many of those pairs are real. A tile past the last has none."""
    lane = tl.arange(0, TOKENS)
    if members is None:
        expert, pair, size = tl.load(experts + tile), tile + lane, 1
    else:
        each = tl.arange(0, PADDED_EXPERTS)
        tiles = (tl.load(counts + each, each < EXPERTS, 0) + TOKENS - 1) // TOKENS
        before = tl.cumsum(tiles) <= tile
        expert = tl.minimum(tl.sum(before.to(tl.int32)), EXPERTS - 1)
        first = (tile - tl.sum(tl.where(before & (each < EXPERTS - 1), tiles, 0))) * TOKENS
        size = tl.load(counts + expert) - first
        pair = tl.load(members + expert * count + first + lane, lane < size, 0)
    return expert, pair, size


@jit
def _accumulate(
    sums: tl.tensor,
    block: tl.tensor,
    inputs: tl.tensor,  # [1, tokens] pointers
    used: tl.tensor,
    first: tl.tensor,
    INPUTS: tl.constexpr,
) -> tl.tensor:
    """sums + block @ x, for the block of weights whose inputs start at `first`."""
    column = first + tl.arange(0, block.shape[1])[:, None]
    x = tl.load(inputs + column, used[None, :] & (column < INPUTS), 0)
    return dot(block.to(x.dtype), x, sums)


@jit_counting
def _matmul(
    x: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    factors: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    experts: tl.tensor,
    members: tl.tensor,
    counts: tl.tensor,
    count: tl.tensor,  # the number of tokens
    EXPERTS: tl.constexpr,
    PADDED_EXPERTS: tl.constexpr,
    READERS: tl.constexpr,  # rows of the result for each row of x
    FORMAT: tl.constexpr,
    ACTIVATION: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    PARTS: tl.constexpr,  # rows of the weight for each output: 2 if it is gated
    TOKENS: tl.constexpr,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    # The grid is ordered so that programs that run together read the same large operand: the same rows of a
    # dense weight, or the same few experts.
    if experts is None:
        first, tile = tl.program_id(1) * (ROWS // PARTS), tl.program_id(0)
        expert, pair, size = 0, tile * TOKENS + tl.arange(0, TOKENS), count - tile * TOKENS
    else:
        first, tile = tl.program_id(0) * (ROWS // PARTS), tl.program_id(1)
        expert, pair, size = _routed_tile(
            tile, experts, members, counts, count, EXPERTS, PADDED_EXPERTS, TOKENS
        )
    if size > 0:
        lane, used = tl.arange(0, ROWS)[:, None], tl.arange(0, TOKENS) < size
        row = tl.minimum(first + lane // PARTS, OUTPUTS - 1) + lane % PARTS * OUTPUTS
        height, sums = OUTPUTS * PARTS, tl.zeros((ROWS, TOKENS), tl.float32)
        earlier = tl.cast(expert, tl.int64) * height  # the rows of all earlier experts
        inputs = x + (pair // READERS).to(tl.int64)[None, :] * INPUTS
        for at in range(0, INPUTS, DEPTH):
            if scales is not None:
                scale = tl.load(scales + earlier * ((INPUTS + SPAN - 1) // SPAN) + at // SPAN * height + row)
            if FORMAT == "mxfp4":
                pieces, byte = (INPUTS + 2 * PIECE_BYTES - 1) // (2 * PIECE_BYTES), tl.arange(0, PIECE_BYTES)
                for group in tl.static_range(4):
                    start = at + group * PIECE_BYTES
                    if group % 2 == 0:  # Past the last piece, x is zero, so any piece will do.
                        piece = earlier * pieces + tl.minimum(start // (2 * PIECE_BYTES), pieces - 1) * height
                        data = tl.load(weight + (piece + row) * PIECE_BYTES + byte[None, :])
                    sums = _accumulate(sums, decode_mxfp4(data, scale, group), inputs, used, start, INPUTS)
            else:
                column = at + tl.arange(0, DEPTH)[None, :]
                block = tl.load(weight + (earlier + row) * INPUTS + column, column < INPUTS, 0)
                if FORMAT == "fp8":
                    block = decode_fp8(block, scale)
                sums = _accumulate(sums, block, inputs, used, at, INPUTS)

        if scales is not None:
            sums *= SHORTFALL
        if factors is not None:
            sums *= tl.load(factors + pair, used, 0)[None, :]
        if bias is not None:
            sums += tl.load(bias + earlier + row).to(tl.float32)
        y = tl.trans(sums)
        if PARTS == 2:
            gates, values = tl.split(tl.reshape(y, (TOKENS, ROWS // 2, 2)))
            y = gated(gates, values, ACTIVATION)
        output = first + tl.arange(0, ROWS // PARTS)[None, :]
        place, stored = pair.to(tl.int64)[:, None] * OUTPUTS + output, used[:, None] & (output < OUTPUTS)
        if residual is not None:
            y += tl.load(residual + place, stored, 0).to(tl.float32)
        tl.store(out + place, y, stored)


@functools.cache
def _register_limit(warps: int) -> int | None:
    """A cap on registers, or None.

    Two large tiles fit a multiprocessor at 128 registers a thread. Only on Hopper does the kernel need no
    more.
    """
    hopper = not INTERPRETED and triton.runtime.driver.active.get_current_target().arch == 90
    return 128 if hopper and warps == TILES[-1].warps else None


def _choose_tile(tokens: int, weight: Packed, x: Tensor) -> tuple[Tile, int, int]:
    """A tile, the inputs that it takes in one step, and how many such steps fit its shared memory."""
    tile = next((tile for tile in TILES if tokens <= tile.tokens), TILES[-1])
    if INTERPRETED:
        tile = tile._replace(rows=INTERPRETED_ROWS)
    # Tensor cores would round float32, and without them a larger tile gains nothing.
    elif x.dtype == torch.float32:
        tile = TILES[0]
    # Decoding quantized weights keeps the integer units busy, so it takes long steps where there is room.
    bits = 8 * weight.weight.itemsize // weight.format.per_element
    deep = bits == 4 or (weight.scales is not None and tile.tokens < TILES[-1].tokens)
    depth = SPAN.value if deep else DEPTH
    step = depth * (tile.tokens * x.itemsize + tile.rows * bits // 8)
    return tile, depth, max(tile.shared_bytes // step, MIN_STAGES)


def matmul(
    x: Tensor,  # [tokens or pairs, inputs]
    weight: Packed,
    residual: Tensor | None = None,
    routes: Routes | None = None,
    factors: Tensor | None = None,  # [tokens, top_k]: scales each pair's input
) -> Tensor:  # [tokens, outputs], or with routes [pairs, outputs]
    tokens, parts = len(routes.experts if routes else x), 1 + weight.gated
    pairs, experts = (routes.experts.numel(), len(weight.weight)) if routes else (tokens, 1)
    out = x.new_empty(pairs, weight.outputs)
    if not tokens:
        return out
    # Experts' loads are uneven, so a tile has room for twice the mean.
    tile, depth, stages = _choose_tile(min(2 * pairs // experts, tokens), weight, x)
    # Launch as many tiles as any routing could need: each expert in use may leave one tile nearly empty.
    tiles = (pairs + min(experts, pairs) * (tile.tokens - 1)) // tile.tokens
    blocks = -(-weight.outputs * parts // tile.rows)
    _matmul[(blocks, tiles) if routes else (tiles, blocks)](
        x, weight.weight, weight.scales, weight.bias, factors, residual, out, *(routes or [None] * 3), tokens,
        experts, power_of_2(experts), pairs // len(x), weight.format.name, weight.activation, weight.inputs,
        weight.outputs, parts, tile.tokens, tile.rows, depth, num_warps=tile.warps, num_stages=stages,
        maxnreg=_register_limit(tile.warps),
    )  # fmt: skip
    return out
