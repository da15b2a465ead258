"""Turns tensors into the addresses that the core takes. It cannot tell their shapes, so these do."""

import numpy as np
import torch
from torch import Tensor

from radixserve.errors import LoadError
from radixserve.ops.batch import Sampling
from radixserve.ops.cpu import _core
from radixserve.ops.specs import DeltaHeads, Heads, Norm, Packed

_SAMPLING = {
    "temperature": np.float32,
    "top_k": np.int32,
    "top_p": np.float32,
    "min_p": np.float32,
    "draws": np.float64,
}


def address(name: str, x: Tensor | None, *shape: int, dtype: torch.dtype = torch.float32) -> int:
    if x is None:
        return 0
    if x.shape != shape:
        raise ValueError(f"{name} must have the shape {shape}, not {tuple(x.shape)}.")
    if x.dtype != dtype or not x.is_cpu or not x.is_contiguous():
        raise ValueError(f"{name} must be a contiguous tensor of {dtype}, on the CPU.")
    return x.data_ptr()


def norm(spec: Norm | None, width: int) -> tuple[int, float]:
    return (address("A norm's weight", spec.weight, width), spec.eps) if spec else (0, 0.0)


def matrix(core: _core.Core, packed: Packed, experts: int = 1) -> "_core._Matrix":
    weight, inputs, outputs = packed.weight, packed.inputs, packed.outputs
    if min(inputs, outputs) < 1:
        raise ValueError(f"A weight cannot take {inputs} inputs to {outputs} outputs.")
    encoding = _core.Encoding[packed.encoding or str(weight.dtype).removeprefix("torch.")]
    band, rows = 2 * core.panel_columns, outputs * (1 + packed.gated)
    columns = experts * _round_up(rows, band)
    match packed.encoding:
        case None:
            size = columns * _round_up(inputs * weight.itemsize, 4 * _core.STEP_WORDS)
        case "int8":
            size = columns * _round_up(inputs, band)
        case _:
            size = experts * _round_up(rows, core.strip_columns) * _core.column_bytes(encoding, inputs)
    if weight.nbytes != size or (packed.encoding == "int8") != (packed.scales is not None):
        raise ValueError(f"These kernels did not pack the weight as {experts} x {rows} x {inputs}.")
    return (
        address("A weight", weight, *weight.shape, dtype=weight.dtype),
        _by_column("A bias", packed.bias, columns),
        _by_column("A weight's scales", packed.scales, columns),
        inputs,
        outputs,
        encoding,
        _core.Activation[packed.activation if packed.gated else "none"],
    )


def heads(h: Heads, rotary_pairs: int) -> "_core._Heads":
    if min(h.queries, h.keys, h.dim, h.growth_period) < 1 or h.window < 0 or h.queries % h.keys:
        raise ValueError(f"Sizes must be positive, and the key heads divide the query heads: {h}.")
    if 2 * rotary_pairs > h.dim:
        raise ValueError(f"A head of {h.dim} has no {rotary_pairs} pairs to rotate.")
    return h.queries, h.keys, h.dim, h.window, h.chunked, h.score_scale, h.gated, h.growth, h.growth_period


def delta_heads(h: DeltaHeads) -> tuple[int, int, int, int, int]:
    sizes = h.keys, h.values, h.key_dim, h.value_dim, h.taps
    if min(sizes) < 1 or h.values % h.keys:
        raise ValueError(f"Sizes must be positive, and the key heads divide the value heads: {h}.")
    return sizes


def padded_dim(h: Heads) -> int:
    if h.dim > _core.MAX_HEAD_DIM:
        raise LoadError(f"Heads of {h.dim} are wider than the CPU kernels' {_core.MAX_HEAD_DIM}.")
    return _round_up(h.dim, _core.HEAD_ALIGN)


def logits(x: Tensor) -> tuple[int, int, int]:
    """With their rows and their vocabulary."""
    if x.dim() != 2 or not x.shape[1]:
        raise ValueError(f"The logits must be rows of one number or more, not {tuple(x.shape)}.")
    return address("The logits", x, *x.shape), x.shape[0], x.shape[1]


def sampling(settings: Sampling, rows: int) -> list[int]:
    addresses = []
    for name, dtype in _SAMPLING.items():
        array = getattr(settings, name)
        if array.shape != (rows,) or array.dtype != dtype or not array.flags.c_contiguous:
            raise ValueError(f"{name} must be a contiguous array of {rows} {dtype.__name__}.")
        addresses.append(array.ctypes.data)
    return addresses


def _by_column(name: str, x: Tensor | None, columns: int) -> int:
    if x is None:
        return 0
    if x.numel() != columns:
        raise ValueError(f"{name} must be packed for {columns} columns, not {x.numel()}.")
    return address(name, x, *x.shape)


def _round_up(size: int, unit: int) -> int:
    return size + -size % unit
