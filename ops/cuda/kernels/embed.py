"""The embedding lookup. It also takes tokens that the GPU has sampled and the host has not seen yet."""

import triton.language as tl
from torch import Tensor

from radixserve.ops.cuda.kernels import jit, power_of_2


@jit
def _embed(
    token_ids: tl.tensor,
    sampled: tl.tensor,
    table: tl.tensor,
    out: tl.tensor,
    SCALE: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    token = tl.load(token_ids + row)
    token = tl.where(token < 0, tl.load(sampled - 1 - token, token < 0, 0), token).to(tl.int64)
    column = tl.arange(0, PADDED)
    inside = column < WIDTH
    values = tl.load(table + token * WIDTH + column, inside, 0).to(tl.float32)
    tl.store(out + row * WIDTH + column, values * SCALE, inside)


def embed(table: Tensor, token_ids: Tensor, sampled: Tensor, scale: float) -> Tensor:
    """Look up [tokens] in a table of [vocab, hidden]. A token id of -1 - r stands for sampled[r]."""
    width = table.shape[1]
    out = table.new_empty(len(token_ids), width)
    _embed[(len(out),)](token_ids, sampled, table, out, float(scale), width, power_of_2(width), num_warps=8)
    return out
