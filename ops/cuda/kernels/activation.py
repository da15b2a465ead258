"""Gates: of a gated weight's values, and of attention's results."""

import math

import triton.language as tl
from torch import Tensor

from radixserve.ops import specs
from radixserve.ops.cuda.kernels import jit

COLUMNS = 1024

CLAMP, CLAMPED_SLOPE = tl.constexpr(specs.CLAMP), tl.constexpr(specs.CLAMPED_SLOPE)
# (1 + tanh(x)) / 2 is sigmoid(2 x).
GELU_SLOPE, GELU_CUBE = tl.constexpr(2 * math.sqrt(2 / math.pi)), tl.constexpr(0.044715)


@jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    return 1 / (1 + tl.exp(-x))


@jit
def gated(gates: tl.tensor, values: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    if ACTIVATION == "clamped":
        gates, values = tl.minimum(gates, CLAMP), tl.minimum(tl.maximum(values, -CLAMP), CLAMP) + 1
        opening = CLAMPED_SLOPE * gates
    elif ACTIVATION == "gelu":
        opening = GELU_SLOPE * gates * (1 + GELU_CUBE * gates * gates)
    else:
        opening = gates
    return gates / (1 + tl.exp(-opening)) * values


@jit
def _join(
    x: tl.tensor, out: tl.tensor, ACTIVATION: tl.constexpr, WIDTH: tl.constexpr, COLUMNS: tl.constexpr
) -> None:
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    at, inside = x + row * 2 * WIDTH + column, column < WIDTH
    gates, values = tl.load(at, inside, 0).to(tl.float32), tl.load(at + WIDTH, inside, 0).to(tl.float32)
    tl.store(out + row * WIDTH + column, gated(gates, values, ACTIVATION), inside)


@jit
def _gate(
    x: tl.tensor, gates: tl.tensor, STRIDE: tl.constexpr, WIDTH: tl.constexpr, COLUMNS: tl.constexpr
) -> None:
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    at, inside = x + row * WIDTH + column, column < WIDTH
    opening = sigmoid(tl.load(gates + row * STRIDE + column, inside, 0).to(tl.float32))
    tl.store(at, tl.load(at, inside, 0).to(tl.float32) * opening, inside)


def join_halves(x: Tensor, activation: specs.Activation) -> Tensor:
    """A row of x has its gates, then its values."""
    rows, width = len(x), x.shape[1] // 2
    out = x.new_empty(rows, width)
    _join[rows, -(-width // COLUMNS)](x, out, activation, width, COLUMNS)
    return out


def scale_by_gates(x: Tensor, gates: Tensor) -> None:
    """x *= sigmoid(gates), where the gates are some columns of a wider tensor."""
    rows, width = x.shape
    _gate[rows, -(-width // COLUMNS)](x, gates, gates.stride(0), width, COLUMNS)
