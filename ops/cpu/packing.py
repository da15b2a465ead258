"""Puts a weight into the panels that csrc/tile.h multiplies."""

import torch
from torch import Tensor
from torch.nn import functional

from radixserve.ops.cpu import _core
from radixserve.ops.cpu.memory import Arena
from radixserve.ops.specs import Activation, Packed


def _by_panel(matrix: Tensor, columns: int, per_word: int, gated: bool) -> Tensor:
    """[outputs, inputs] as [panels, words, parts, columns of a part, per_word], padded with zeros."""
    parts = matrix.reshape(2 if gated else 1, -1, matrix.shape[1])
    columns //= len(parts)
    padding = (0, -parts.shape[2] % (_core.STEP_WORDS * per_word), 0, -parts.shape[1] % columns)
    if any(padding):
        parts = functional.pad(parts, padding)
    return parts.reshape(len(parts), -1, columns, parts.shape[2] // per_word, per_word).permute(1, 3, 0, 2, 4)


def pack(
    weight: Tensor,
    bias: Tensor | None,
    gated: bool,
    activation: Activation,
    columns: int,
    dtype: torch.dtype,
    arena: Arena,
) -> Packed:
    panels = _by_panel(weight, columns, 4 // dtype.itemsize, gated)
    if bias is not None:
        bias = _by_panel(bias[:, None], columns, 1, gated)[:, 0].flatten().to(torch.float32, copy=True)
    outputs, inputs = weight.shape
    packed = arena.zeros(panels.shape, dtype).copy_(panels)
    return Packed(packed, bias, inputs, outputs // 2 if gated else outputs, gated, activation)
