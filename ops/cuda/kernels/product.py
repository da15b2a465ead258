"""The products that cuBLAS cannot do: with quantized weights, and with an expert for each row.

A program multiplies some rows of a weight by a tile of tokens. The weight is the left operand: tensor cores
take that one from registers, where it is decoded, and let the other be as narrow as 16 tokens.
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


# Few tokens are bound by memory, and want many programs that each read far ahead. Many want the largest tile
# of which two fit a multiprocessor, so that one decodes while the other multiplies.
TILES = [Tile(16, 64, 4, 50 << 10), Tile(64, 64, 4, 72 << 10), Tile(128, 128, 8, 96 << 10)]
DEPTH = 64
MIN_STAGES = 3  # With two, a step's loads start only as the step before ends.
INTERPRETED_ROWS = 256


class Routes(NamedTuple):
    """A *pair* is a token and one of its experts. Token t has the pairs from t * chosen on."""

    experts: Tensor  # [tokens, chosen]
    members: Tensor | None  # [experts, tokens]: each expert's pairs. Without it, each pair is a tile.
    counts: Tensor | None  # [experts]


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
    """A tile's expert, its pairs, and how many of those are real: none, for a tile past the last."""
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
def _added(
    sums: tl.tensor,
    block: tl.tensor,
    inputs: tl.tensor,  # [1, tokens] pointers
    used: tl.tensor,
    first: tl.tensor,
    INPUTS: tl.constexpr,
) -> tl.tensor:
    column = first + tl.arange(0, block.shape[1])[:, None]
    x = tl.load(inputs + column, used[None, :] & (column < INPUTS), 0)
    return dot(block.to(x.dtype), x, sums)


@jit_counting
def _product(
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
    count: tl.tensor,  # of tokens
    EXPERTS: tl.constexpr,
    PADDED_EXPERTS: tl.constexpr,
    READERS: tl.constexpr,  # rows of the result for each row of x
    ENCODING: tl.constexpr,
    ACTIVATION: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    PARTS: tl.constexpr,  # rows of the weight for each output: 2 if it is gated
    TOKENS: tl.constexpr,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    # Programs that run together share what is largest: a dense weight's rows, or a few experts.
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
        earlier = tl.cast(expert, tl.int64) * height  # rows of the experts before
        inputs = x + (pair // READERS).to(tl.int64)[None, :] * INPUTS
        for at in range(0, INPUTS, DEPTH):
            if ENCODING is not None:
                scale = tl.load(scales + earlier * ((INPUTS + SPAN - 1) // SPAN) + at // SPAN * height + row)
            if ENCODING == "mxfp4":
                pieces, byte = (INPUTS + 2 * PIECE_BYTES - 1) // (2 * PIECE_BYTES), tl.arange(0, PIECE_BYTES)
                for group in tl.static_range(4):
                    start = at + group * PIECE_BYTES
                    if group % 2 == 0:  # Past the last piece, x is zero, so any piece will do.
                        piece = earlier * pieces + tl.minimum(start // (2 * PIECE_BYTES), pieces - 1) * height
                        data = tl.load(weight + (piece + row) * PIECE_BYTES + byte[None, :])
                    sums = _added(sums, decode_mxfp4(data, scale, group), inputs, used, start, INPUTS)
            else:
                column = at + tl.arange(0, DEPTH)[None, :]
                block = tl.load(weight + (earlier + row) * INPUTS + column, column < INPUTS, 0)
                if ENCODING == "fp8":
                    block = decode_fp8(block, scale)
                sums = _added(sums, block, inputs, used, at, INPUTS)

        if ENCODING is not None:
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
    """Two large tiles fit a multiprocessor at 128 registers a thread. Only Hopper's need no more."""
    hopper = not INTERPRETED and triton.runtime.driver.active.get_current_target().arch == 90
    return 128 if hopper and warps == TILES[-1].warps else None


def _shape(tokens: int, weight: Packed, x: Tensor) -> tuple[Tile, int, int]:
    """A tile, the inputs that it takes at a time, and how many such steps fit its shared memory."""
    tile = next((tile for tile in TILES if tokens <= tile.tokens), TILES[-1])
    if INTERPRETED:
        tile = tile._replace(rows=INTERPRETED_ROWS)
    elif x.dtype == torch.float32:  # Tensor cores would round it, and without them size gains nothing.
        tile = TILES[0]
    # Decoding keeps the integer units busy, so its steps are long where there is room.
    deep = weight.encoding == "mxfp4" or (weight.encoding and tile.tokens < TILES[-1].tokens)
    depth, bits = (
        SPAN.value if deep else DEPTH,
        4 if weight.encoding == "mxfp4" else 8 * weight.weight.itemsize,
    )
    step = depth * (tile.tokens * x.itemsize + tile.rows * bits // 8)
    return tile, depth, max(tile.shared_bytes // step, MIN_STAGES)


def product(
    x: Tensor,  # a row for each token, or for each pair
    weight: Packed,
    residual: Tensor | None = None,
    routes: Routes | None = None,
    factors: Tensor | None = None,  # of each pair's input
) -> Tensor:  # a row for each token, or with routes for each pair
    tokens, parts = len(routes.experts if routes else x), 1 + weight.gated
    pairs, experts = (routes.experts.numel(), len(weight.weight)) if routes else (tokens, 1)
    out = x.new_empty(pairs, weight.outputs)
    if not tokens:
        return out
    # Experts' loads are uneven, so a tile has room for twice the mean.
    tile, depth, stages = _shape(min(2 * pairs // experts, tokens), weight, x)
    # The most that any routing needs: each expert in use may leave one tile all but empty.
    tiles = (pairs + min(experts, pairs) * (tile.tokens - 1)) // tile.tokens
    blocks = -(-weight.outputs * parts // tile.rows)
    _product[(blocks, tiles) if routes else (tiles, blocks)](
        x, weight.weight, weight.scales, weight.bias, factors, residual, out, *(routes or [None] * 3), tokens,
        experts, power_of_2(experts), pairs // len(x), weight.encoding, weight.activation, weight.inputs,
        weight.outputs, parts, tile.tokens, tile.rows, depth, num_warps=tile.warps, num_stages=stages,
        maxnreg=_register_limit(tile.warps),
    )  # fmt: skip
    return out
