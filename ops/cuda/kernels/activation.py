"""Gating: the activation of a gated MLP, and the output gate of attention."""

import math

import triton.language as tl
from torch import Tensor

from radixserve.ops import specs
from radixserve.ops.cuda.kernels import jit

COLUMNS = 1024

CLAMP, CLAMPED_SLOPE = tl.constexpr(specs.CLAMP), tl.constexpr(specs.CLAMPED_SLOPE)
# GELU's tanh form is computed with a sigmoid, since (1 + tanh(x)) / 2 = sigmoid(2 x).
GELU_SLOPE, GELU_CUBE = tl.constexpr(2 * math.sqrt(2 / math.pi)), tl.constexpr(0.044715)


@jit
def gated(gates: tl.tensor, values: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    """Join gates and values by one of the activations that specs.py defines."""
    if ACTIVATION == "clamped":
        gates, values = tl.minimum(gates, CLAMP), tl.minimum(tl.maximum(values, -CLAMP), CLAMP) + 1
        opening = CLAMPED_SLOPE * gates
    elif ACTIVATION == "gelu":
        opening = GELU_SLOPE * gates * (1 + GELU_CUBE * gates * gates)
    else:
        opening = gates
    return gates / (1 + tl.exp(-opening)) * values


@jit
def _gate(
    gates: tl.tensor,
    values: tl.tensor,
    out: tl.tensor,
    ACTIVATION: tl.constexpr,
    GATES_STRIDE: tl.constexpr,
    VALUES_STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    g = tl.load(gates + row * GATES_STRIDE + column, column < WIDTH, 0).to(tl.float32)
    v = tl.load(values + row * VALUES_STRIDE + column, column < WIDTH, 0).to(tl.float32)
    y = v * tl.sigmoid(g) if ACTIVATION == "sigmoid" else gated(g, v, ACTIVATION)
    tl.store(out + row * WIDTH + column, y, column < WIDTH)


def gate(gates: Tensor, values: Tensor, activation: str) -> Tensor:
    """Join gates and values by an MLP's activation, or as sigmoid(gates) * values for "sigmoid".

    Both are [rows, width], and may be some columns of a wider tensor.
    """
    (rows, width), out = values.shape, values.new_empty(values.shape)
    _gate[rows, -(-width // COLUMNS)](
        gates, values, out, activation, gates.stride(0), values.stride(0), width, COLUMNS
    )
    return out
