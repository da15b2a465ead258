"""Matmuls in 8 bits."""

import pytest
import torch
from torch.testing import assert_close

from radixserve.ops.cpu import CpuOps, _core
from radixserve.ops.formats import INT8
from radixserve.ops.specs import Experts, Norm


@pytest.fixture(params=_core.instruction_sets())
def isa(request):
    """Every instruction set, since VNNI changes the int8 kernels."""
    torch.manual_seed(0)
    return request.param


@pytest.fixture
def dtype():
    return torch.bfloat16


def error(got, expected):
    return (got - expected).norm() / expected.norm()


@pytest.mark.parametrize("inputs", [1, 33, 64, 200, 1700])
def test_numbers_that_fit_8_bits_multiply_exactly(ops, inputs):
    weight = torch.randint(-127, 128, (70, inputs)).float()
    weight[:, 0], weight[0], weight[1] = 127, 127, -127
    for rows in (1, 2, 3, 4, 5, 6, 7, 50):
        x = 127.0 * torch.randint(-1, 2, (rows, inputs))
        x[0] = -127
        assert_close(
            ops.linear(x, ops.pack(INT8.from_floats(weight))).double(),
            x.double() @ weight.T.double(),
            atol=0,
            rtol=4e-6,
        )


@pytest.mark.parametrize("gated", [False, True])
def test_linear_is_near_the_reference(ops, reference, gated):
    weight = torch.randn(130 * (1 + gated), 300) * torch.rand(130 * (1 + gated), 1) / 17
    x, bias, extras = (
        torch.randn(20, 300),
        torch.randn(len(weight)) / 9,
        {"norm": Norm(torch.rand(300), 1e-5)},
    )
    weight[3], x[4] = 0, 0
    got = ops.linear(x, ops.pack(INT8.from_floats(weight), bias, gated=gated), **extras)
    assert error(got, reference.linear(x, reference.pack(weight, bias, gated=gated), **extras)) < 0.02


def test_an_outlier_affects_only_its_own_group(ops):
    weight, x = torch.randn(64, 2048), torch.randn(8, 2048)
    weight[:, 5], x[:, 5] = 0, 1e4
    assert error(ops.linear(x, ops.pack(INT8.from_floats(weight))), x @ weight.T) < 0.2


def test_a_row_has_the_same_bits_in_any_batch_on_any_threads_with_or_without_vnni(ops, isa, dtype):
    weight, x = torch.randn(330, 1700), torch.randn(203, 1700)
    whole = ops.linear(x, ops.pack(INT8.from_floats(weight), gated=True))
    alone = CpuOps(dtype, isa.split("_")[0], 1)
    packed = alone.pack(INT8.from_floats(weight), gated=True)
    for size in (1, 2, 3, 4, 5, 6, 13):
        assert torch.equal(torch.cat([alone.linear(part, packed) for part in x[:26].split(size)]), whole[:26])


def test_experts_are_near_the_reference(ops, reference):
    gate_up, down, bias = (
        torch.randn(5, 2 * 70, 138) / 12,
        torch.randn(5, 138, 70) / 8,
        torch.randn(5, 138) / 9,
    )
    x, logits = torch.randn(40, 138), torch.randn(40, 5)
    got, expected = (
        o.experts(x, logits, Experts(5, 2, "softmax", pack(gate_up, gated=True), pack(down, bias)))
        for o, pack in (
            (ops, lambda weight, *bias, **how: ops.pack(INT8.from_floats(weight), *bias, **how)),
            (reference, reference.pack),
        )
    )
    assert error(got, expected) < 0.03
