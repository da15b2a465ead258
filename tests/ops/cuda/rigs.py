"""What the tests of the CUDA operations have in common."""

import pytest
import torch
from torch.testing import assert_close

from radixserve.ops.batch import Batch, StateTable
from radixserve.ops.cuda import CudaOps
from radixserve.ops.reference import ReferenceOps
from radixserve.ops.specs import GROUP, DeltaWeights, Norm, Quantized
from tests.ops.rigs import ints

DTYPES = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)


def both(dtype, backend="triton"):
    ops = CudaOps(dtype, backend, graphs=True)
    return ops, ReferenceOps(ops.device, dtype)


def assert_near(got, expected, dtype):
    """In bfloat16, within a few roundings of the largest values."""
    tolerance = 1e-4 if dtype == torch.float32 else 0.02 * expected.abs().max().item()
    assert_close(got.float(), expected, atol=tolerance, rtol=1e-4)


def first_seen(position, heads):
    if not heads.window:
        return 0
    return position - position % heads.window if heads.chunked else max(position + 1 - heads.window, 0)


def hide_old_slots(batch, heads):
    """As a window pool's table does."""
    table = batch.tables[heads.pool]
    for sequence, start in enumerate(table.starts):
        table.slots[start : start + first_seen(batch.positions[batch.sequences == sequence][0], heads)] = -1


def random_weight(encoding, *shape):
    """Of [..., outputs, inputs], with rows about as long as 1."""
    *rows, inputs = shape
    if not encoding:
        return torch.randn(shape) / inputs**0.5
    groups = (*rows, -(-inputs // GROUP[encoding]))
    if encoding == "fp8":
        data = (100 * torch.randn(shape)).clamp(-448, 448).to(torch.float8_e4m3fn).view(torch.uint8)
        return Quantized(encoding, data, (torch.rand(groups) + 0.5) / (100 * inputs**0.5))
    scales = torch.randint(3, groups) + 124 - inputs.bit_length() // 2
    return Quantized(encoding, torch.randint(256, (*rows, inputs // 2), dtype=torch.uint8), scales.byte())


def delta_weights(heads, device):
    """The first head hardly decays, and the last forgets at once."""
    convolution, bias = torch.randn(heads.taps, heads.channels) / 2, torch.linspace(-7, 3, heads.values)
    rate, gain = -torch.logspace(-1, 1, heads.values), torch.rand(heads.value_dim) + 0.5
    return DeltaWeights(*(x.to(device) for x in (convolution, rate, bias)), Norm(gain.to(device), 1e-6))


def recurrent_batch(sequences):
    """Each has its own state, its positions, and the states to save by position."""
    tokens = [(s, p, saves.get(p, -1)) for s, (_, span, saves) in enumerate(sequences) for p in span]
    index, positions, saves = map(ints, zip(*tokens, strict=True))
    table = StateTable(ints(own for own, _, _ in sequences), saves)
    return Batch(positions, positions, index, ints(range(len(tokens))), {}, table)
