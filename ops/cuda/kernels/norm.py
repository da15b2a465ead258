"""RMSNorm of whole rows."""

import triton.language as tl
from torch import Tensor

from radixserve.ops.cuda.kernels import jit, power_of_2
from radixserve.ops.specs import Norm


@jit
def _norm(
    x: tl.tensor,
    norm_weight: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    EPS: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    column = tl.arange(0, PADDED)
    at, inside = tl.program_id(0).to(tl.int64) * WIDTH + column, column < WIDTH
    row = tl.load(x + at, inside, 0).to(tl.float32)
    row *= tl.rsqrt(tl.sum(row * row) / WIDTH + EPS) * tl.load(norm_weight + column, inside, 0)
    if residual is not None:
        row += tl.load(residual + at, inside, 0).to(tl.float32)
    tl.store(out + at, row, inside)


def normed(x: Tensor, norm: Norm | None, residual: Tensor | None = None) -> Tensor:
    """residual + norm(x), for [rows, width]. Without a norm, this returns x itself."""
    if norm is None:
        return x
    (rows, width), out = x.shape, x.new_empty(x.shape)
    _norm[(rows,)](x, norm.weight, residual, out, norm.eps, width, power_of_2(width), num_warps=8)
    return out
