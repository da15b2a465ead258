"""Puts a weight into the bands of csrc/tile.h or csrc/int8.h, or the strips of csrc/encodings.h."""

import torch
from torch import Tensor
from torch.nn import functional

from radixserve.ops.cpu import _core
from radixserve.ops.cpu.memory import Arena
from radixserve.ops.specs import GROUP, Quantized

ROUNDED_ROWS = 4096  # at a time, since they pass through float32


def _in_bands(matrix: Tensor, panel: int, per_word: int, gated: bool) -> Tensor:
    """[outputs, inputs] as [bands, words, 2 panels, parts, columns of a part, per_word], zero-padded."""
    parts = matrix.reshape(2 if gated else 1, -1, matrix.shape[1])
    columns = panel // len(parts)
    padding = (0, -parts.shape[2] % (_core.STEP_WORDS * per_word), 0, -parts.shape[1] % (2 * columns))
    if any(padding):
        parts = functional.pad(parts, padding)
    bands = parts.reshape(len(parts), -1, 2, columns, parts.shape[2] // per_word, per_word)
    return bands.permute(1, 4, 2, 0, 3, 5)


def _by_expert(weight: Tensor) -> Tensor:
    return weight if weight.ndim == 3 else weight[None]


class Packer:
    """Experts are packed one at a time, so that no temporary copy is larger than one of them."""

    def __init__(self, core: _core.Core, dtype: torch.dtype) -> None:
        self._core, self._dtype, self._arena = core, dtype, Arena()

    def bias(self, bias: Tensor, gated: bool) -> Tensor:
        rows = bias.reshape(-1, bias.shape[-1], 1)
        return torch.stack([_in_bands(row, self._core.panel_columns, 1, gated)[:, 0] for row in rows]).float()

    def dense(self, weight: Tensor, gated: bool) -> Tensor:
        matrices, columns, per_word = _by_expert(weight), self._core.panel_columns, 4 // self._dtype.itemsize
        for expert, matrix in enumerate(matrices):
            bands = _in_bands(matrix, columns, per_word, gated)
            if expert == 0:
                packed = self._arena.zeros((len(matrices), *bands.shape), self._dtype)
            packed[expert] = bands
        return packed

    def int8(self, weight: Tensor, gated: bool) -> tuple[Tensor, Tensor]:
        """The bands, and each column's scale."""
        matrices, columns = _by_expert(weight), self._core.panel_columns
        scales = torch.maximum(matrices.amax(-1), -matrices.amin(-1)).float().clamp_min(1e-30) / 127
        padding = -weight.shape[-1] % (2 * columns)
        for expert, matrix in enumerate(matrices):
            rounded = torch.zeros(len(matrix), matrix.shape[1] + padding, dtype=torch.uint8)
            for first in range(0, len(matrix), ROUNDED_ROWS):
                rows = slice(first, first + ROUNDED_ROWS)
                rounded[rows, : matrix.shape[1]] = (matrix[rows] / scales[expert, rows, None]).round_() + 128
            by_lane = rounded.view(len(rounded), -1, 4, columns // 2).mT.flatten(1)
            bands = _in_bands(by_lane, columns, 4, gated)
            if expert == 0:
                packed = self._arena.zeros((len(matrices), *bands.shape), torch.uint8)
            packed[expert] = bands
        return packed, self.bias(scales, gated)

    def quantized(self, weight: Quantized, gated: bool) -> Tensor:
        (rows, inputs), encoding = weight.shape[-2:], _core.Encoding[weight.encoding]
        groups = (*weight.shape[:-1], -(-inputs // GROUP[weight.encoding]))
        if weight.data.dtype != torch.uint8 or weight.scales.shape != groups:
            raise ValueError(f"A quantized weight of {weight.shape} must be bytes, with scales of {groups}.")
        matrices, columns = _by_expert(weight.data), self._core.strip_columns
        shape = len(matrices), rows + -rows % columns, _core.column_bytes(encoding, inputs)
        packed = self._arena.zeros(shape, torch.uint8)
        scale_type = torch.uint8 if weight.encoding == "mxfp4" else torch.float32
        for target, data, scales in zip(packed, matrices, _by_expert(weight.scales), strict=True):
            data, scales = data.cpu().contiguous(), scales.to("cpu", scale_type).contiguous()
            program = _core.Program(self._core)
            program.pack(data.data_ptr(), scales.data_ptr(), encoding, inputs, rows, gated, target.data_ptr())
            program.run()
        return packed
