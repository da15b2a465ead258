"""Copies weights to the GPU. kernels/quantized.py describes the layout of the quantized ones."""

import torch
from torch import Tensor
from torch.nn import functional

from radixserve.ops.cuda.kernels.quantized import PIECE_BYTES
from radixserve.ops.formats import Layout, Matrix, Packer


def _cut(x: Tensor, width: int) -> Tensor:
    """[..., rows, columns] as [..., rows, pieces, width], padded with zeros."""
    return functional.pad(x, (0, -x.shape[-1] % width)).reshape(*x.shape[:-1], -1, width)


class CudaPacker(Packer):
    def bias(self, bias: Tensor, gated: bool) -> Tensor:
        return bias.to(self.device).to(self.dtype).contiguous()

    def floats(self, weight: Tensor, gated: bool) -> Layout:
        return weight.to(self.device).to(self.dtype).contiguous(), None

    def quantized(self, weight: Matrix, gated: bool) -> Layout:
        data, scales = weight.data.to(self.device), weight.scales.to(self.device)
        if weight.format.per_element == 2:  # 4-bit weights are cut into pieces, and four scales make a word.
            first, second = _cut(data, PIECE_BYTES.value).chunk(2, dim=-1)
            data = torch.stack([first & 15 | second << 4, first >> 4 | second & 240], dim=-1).flatten(-2)
            data, scales = data.transpose(-2, -3), _cut(scales, 4).contiguous().view(torch.int32)[..., 0]
        return data.view(torch.int8).contiguous(), scales.mT.contiguous()
