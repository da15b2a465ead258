"""Linear layers with unquantized weights.

cuBLAS multiplies many rows. A single row is bound by memory, and gets one kernel that also fuses the norm,
the activation and the residual.
"""

import triton.language as tl
from torch import Tensor
from torch.nn import functional

from radixserve.ops.cuda.kernels import INTERPRETED, jit, power_of_2
from radixserve.ops.cuda.kernels.activation import gate, gated
from radixserve.ops.cuda.kernels.norm import normed
from radixserve.ops.specs import Norm, Packed

# A program keeps 16 KB of weights in flight, and a layer of 4,096 outputs gives each multiprocessor
# several programs.
MATVEC_ROWS, MATVEC_COLUMNS = 128 if INTERPRETED else 8, 1024


@jit
def _matvec(
    x: tl.tensor,
    norm_weight: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    EPS: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    PARTS: tl.constexpr,  # rows of the weight for each output: 2 if it is gated
    ACTIVATION: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    first, lane = tl.program_id(0).to(tl.int64) * (ROWS // PARTS), tl.arange(0, ROWS)
    row = tl.minimum(first + lane // PARTS, OUTPUTS - 1) + lane % PARTS * OUTPUTS
    sums, squares = tl.zeros((ROWS, COLUMNS), tl.float32), tl.zeros((1, COLUMNS), tl.float32)
    for start in range(0, INPUTS, COLUMNS):
        column = start + tl.arange(0, COLUMNS)[None, :]
        inside = column < INPUTS
        block = tl.load(weight + row[:, None] * INPUTS + column, inside, 0, eviction_policy="evict_first")
        part = tl.load(x + column, inside, 0).to(tl.float32)
        if norm_weight is not None:
            squares += part * part
            part *= tl.load(norm_weight + column, inside, 0)
        sums += block.to(tl.float32) * part
    y = tl.sum(sums, 1)
    if norm_weight is not None:
        y *= tl.rsqrt(tl.sum(squares) / INPUTS + EPS)
    if bias is not None:
        y += tl.load(bias + row).to(tl.float32)
    if PARTS == 2:
        gates, values = tl.split(tl.reshape(y, (ROWS // 2, 2)))
        y = gated(gates, values, ACTIVATION)
    output = first + tl.arange(0, ROWS // PARTS)
    if residual is not None:
        y += tl.load(residual + output, output < OUTPUTS, 0).to(tl.float32)
    tl.store(out + output, y, output < OUTPUTS)


def matvec(x: Tensor, weight: Packed, norm: Norm | None, residual: Tensor | None) -> Tensor:
    """Ops.linear for an x of [1, inputs]."""
    out, parts = x.new_empty(1, weight.outputs), 1 + weight.gated
    norm_weight, eps = (norm.weight, norm.eps) if norm else (None, 0.0)
    _matvec[(-(-weight.outputs * parts // MATVEC_ROWS),)](
        x, norm_weight, weight.weight, weight.bias, residual, out, eps, weight.inputs, weight.outputs, parts,
        weight.activation, MATVEC_ROWS, min(power_of_2(weight.inputs), MATVEC_COLUMNS), num_warps=4,
    )  # fmt: skip
    return out


def cublas_linear(x: Tensor, weight: Packed, norm: Norm | None, residual: Tensor | None) -> Tensor:
    """Ops.linear for an x of [rows, inputs]."""
    x = normed(x, norm)
    if residual is not None and residual is not x and weight.bias is None and not weight.gated:
        return residual.addmm_(x, weight.weight.T)
    y = functional.linear(x, weight.weight, weight.bias)
    if weight.gated:
        y = gate(y[:, : weight.outputs], y[:, weight.outputs :], weight.activation)
    return y if residual is None else y.add_(residual)
