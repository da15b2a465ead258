"""Chooses the implementation for a device."""

import torch

from radixserve.errors import LoadError
from radixserve.ops import host
from radixserve.ops.base import Ops
from radixserve.ops.reference import ReferenceOps


def select_ops(device: str, dtype: str, kernels: str, threads: int | None) -> Ops:
    if device == "auto":
        device = "cuda" if torch.cuda.is_available() and kernels in ("auto", "reference") else "cpu"
    if device == "cuda" and not torch.cuda.is_available():
        raise LoadError("PyTorch finds no CUDA device. Install its CUDA build, or use --device cpu.")
    precision = torch.float32 if dtype == "float32" else torch.bfloat16
    if device != "cpu" or kernels == "reference":
        return ReferenceOps(torch.device(device), precision)
    try:
        from radixserve.ops.cpu import CpuOps  # Other devices run without the C++ core built.
    except ImportError as error:
        raise LoadError(f"The CPU kernels are not built ({error}). Install with pip.") from error
    return CpuOps(precision, kernels, threads or host.usable_cores())
