"""Puts a weight into the panels that csrc/tile.h multiplies, or the strips of csrc/encodings.h."""

import torch
from torch import Tensor
from torch.nn import functional

from radixserve.ops.cpu import _core
from radixserve.ops.cpu.memory import Arena
from radixserve.ops.specs import Quantized


def _by_panel(matrix: Tensor, columns: int, per_word: int, gated: bool) -> Tensor:
    """[outputs, inputs] as [panels, words, parts, columns of a part, per_word], padded with zeros."""
    parts = matrix.reshape(2 if gated else 1, -1, matrix.shape[1])
    columns //= len(parts)
    padding = (0, -parts.shape[2] % (_core.STEP_WORDS * per_word), 0, -parts.shape[1] % columns)
    if any(padding):
        parts = functional.pad(parts, padding)
    return parts.reshape(len(parts), -1, columns, parts.shape[2] // per_word, per_word).permute(1, 3, 0, 2, 4)


def _by_expert(weight: Tensor) -> Tensor:
    return weight if weight.ndim == 3 else weight[None]


class Packer:
    """Experts are packed one at a time, so that no temporary copy is larger than one of them."""

    def __init__(self, core: _core.Core, dtype: torch.dtype) -> None:
        self._core, self._dtype, self._arena = core, dtype, Arena()

    def bias(self, bias: Tensor, gated: bool) -> Tensor:
        rows = bias.reshape(-1, bias.shape[-1], 1)
        return torch.stack([_by_panel(row, self._core.panel_columns, 1, gated)[:, 0] for row in rows]).float()

    def dense(self, weight: Tensor, gated: bool) -> Tensor:
        matrices, columns, per_word = _by_expert(weight), self._core.panel_columns, 4 // self._dtype.itemsize
        for expert, matrix in enumerate(matrices):
            panels = _by_panel(matrix, columns, per_word, gated)
            if expert == 0:
                packed = self._arena.zeros((len(matrices), *panels.shape), self._dtype)
            packed[expert] = panels
        return packed

    def quantized(self, weight: Quantized, gated: bool) -> Tensor:
        (rows, inputs), encoding = weight.shape[-2:], _core.Encoding[weight.encoding]
        matrices, columns = _by_expert(weight.data), self._core.strip_columns
        shape = len(matrices), rows + -rows % columns, _core.column_bytes(encoding, inputs)
        packed = self._arena.zeros(shape, torch.uint8)
        scale_type = torch.uint8 if weight.encoding == "mxfp4" else torch.float32
        for target, data, scales in zip(packed, matrices, _by_expert(weight.scales), strict=True):
            data, scales = data.contiguous(), scales.to(scale_type).contiguous()
            program = _core.Program(self._core)
            program.pack(data.data_ptr(), scales.data_ptr(), encoding, inputs, rows, gated, target.data_ptr())
            program.run()
        return packed
