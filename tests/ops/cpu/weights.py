"""Random weights in each format, scaled so that a matmul with normal rows gives results near 1."""

import math

import torch

from radixserve.ops.formats import FORMATS, Matrix


def random_weight(encoding, *shape):
    *rows, inputs = shape
    if encoding is None:
        return torch.randn(shape) / inputs**0.5
    _, groups = FORMATS[encoding].shapes(shape)
    if encoding == "fp8":
        data = torch.randn(shape).to(torch.float8_e4m3fn).view(torch.uint8)
        return Matrix(FORMATS[encoding], data, (0.5 + torch.rand(groups)) / inputs**0.5)
    data = torch.randint(256, (*rows, inputs // 2), dtype=torch.uint8)
    highest = 126 - round(math.log2(inputs) / 2)
    return Matrix(FORMATS[encoding], data, torch.randint(highest - 2, highest + 1, groups, dtype=torch.uint8))
