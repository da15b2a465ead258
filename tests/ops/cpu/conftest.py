import pytest
import torch

from radixserve.ops.cpu import CpuOps, _core
from radixserve.ops.reference import ReferenceOps


@pytest.fixture(params=[name for name in _core.instruction_sets() if "vnni" not in name])
def isa(request):
    torch.manual_seed(0)
    return request.param


@pytest.fixture(params=[torch.bfloat16, torch.float32], ids=str)
def dtype(request):
    return request.param


@pytest.fixture
def ops(isa, dtype):
    return CpuOps(dtype, isa, 3)


@pytest.fixture
def reference(dtype):
    return ReferenceOps(torch.device("cpu"), dtype)


@pytest.fixture
def tolerance(isa, dtype):
    """Of a product whose results are near 1. Multiplying in bfloat16 rounds its rows too."""
    return 4e-2 if "bf16" in isa and dtype == torch.bfloat16 else 2e-5
