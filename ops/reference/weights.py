"""Quantized weights as plain numbers."""

import torch
from torch import Tensor

from radixserve.ops.specs import GROUP, Quantized

_E2M1 = [0, 0.5, 1, 1.5, 2, 3, 4, 6]


def dequantize(weight: Quantized) -> Tensor:  # float32
    data, scales = weight.data, weight.scales.float()
    if weight.encoding == "mxfp4":
        table = torch.tensor([*_E2M1, *(-value for value in _E2M1)], device=data.device)
        values = table[torch.stack([data & 15, data >> 4], dim=-1).flatten(-2).long()]
        scales = torch.exp2(scales - 127)
    else:
        values = data.view(torch.float8_e4m3fn).float()
    return values * scales.repeat_interleave(GROUP[weight.encoding], dim=-1)[..., : values.shape[-1]]
