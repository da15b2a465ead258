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
    """For a matmul whose results are near 1. The bfloat16 kernels round the activations too."""
    return 4e-2 if "bf16" in isa and dtype == torch.bfloat16 else 2e-5
