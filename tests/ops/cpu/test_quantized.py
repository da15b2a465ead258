"""Matmuls with weights that stay quantized."""

import pytest
import torch
from torch.testing import assert_close

from radixserve.ops.cpu import CpuOps
from radixserve.ops.formats import FORMATS, MXFP4, Matrix
from radixserve.ops.specs import Norm
from tests.ops.cpu.weights import random_weight

ENCODINGS = pytest.mark.parametrize("encoding", ["mxfp4", "fp8"])


@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize(
    ("encoding", "inputs", "outputs"),
    [("mxfp4", 32, 1), ("mxfp4", 166, 70), ("mxfp4", 288, 257), ("fp8", 1, 7), ("fp8", 301, 130)],
)
def test_linear_matches_the_reference(ops, reference, tolerance, encoding, inputs, outputs, gated):
    weight, bias = random_weight(encoding, outputs * (1 + gated), inputs), torch.randn(outputs * (1 + gated))
    packed = {o: o.pack(weight, bias, gated=gated) for o in (ops, reference)}
    for rows in (1, 2, 3, 4, 5, 7, 100):
        x, norm = torch.randn(rows, inputs), Norm(torch.rand(inputs) + 0.5, 1e-5)
        residual = torch.randn(rows, outputs)
        got, expected = (o.linear(x, packed[o], norm=norm, residual=residual) for o in (ops, reference))
        assert_close(got, expected, atol=tolerance, rtol=tolerance)


@ENCODINGS
@pytest.mark.parametrize("rows", [1, 64])
def test_every_number_decodes_exactly(ops, encoding, rows):
    data = (torch.arange(256)[:, None] + torch.arange(64)).to(torch.uint8)
    if encoding == "fp8":
        data[data & 127 == 127] = 0  # NaN
        weight = Matrix(FORMATS[encoding], data, torch.rand(256, 1))
    else:
        weight = Matrix(FORMATS[encoding], data, (2 + torch.arange(1024).view(256, 4) % 251).to(torch.uint8))
    packed = ops.pack(weight)
    got = torch.cat([ops.linear(x, packed) for x in torch.eye(packed.inputs).split(rows)])
    assert torch.equal(got.T, weight.dequantize())


def test_the_lowest_scales_of_mxfp4_give_next_to_nothing(ops):
    data = torch.arange(256, dtype=torch.uint8)[:, None].repeat(1, 32)
    weight = Matrix(MXFP4, data, torch.tensor([0, 1], dtype=torch.uint8).repeat(256, 1))
    assert ops.linear(torch.ones(1, 64), ops.pack(weight)).abs().max() < 1e-34


@ENCODINGS
def test_a_row_has_the_same_bits_in_any_batch_on_any_threads(ops, isa, dtype, encoding):
    weight, x = random_weight(encoding, 330, 416), torch.randn(110, 416)
    whole = ops.linear(x, ops.pack(weight, gated=True))
    alone = CpuOps(dtype, isa, 1)
    packed = alone.pack(weight, gated=True)
    for size in (1, 2, 3, 4, 5, 6, 13):
        assert torch.equal(torch.cat([alone.linear(part, packed) for part in x.split(size)]), whole)


@ENCODINGS
def test_packing_keeps_the_size_and_takes_any_strides(ops, encoding):
    wide, x = random_weight(encoding, 512, 384), torch.randn(2, 384)
    weight = Matrix(FORMATS[encoding], wide.data[::2], wide.scales[::2])
    packed = ops.pack(weight)
    assert packed.weight.nbytes == weight.data.nbytes + weight.scales.nbytes
    assert torch.equal(ops.linear(x, packed), ops.linear(x, ops.pack(wide))[:, ::2])
