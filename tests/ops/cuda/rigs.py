"""What the tests of the CUDA operations have in common."""

import pytest
import torch
from torch.testing import assert_close

from radixserve.ops.cuda import CudaOps
from radixserve.ops.reference import ReferenceOps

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
