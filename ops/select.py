"""Chooses the back end for a device."""

import os

import torch

from radixserve.errors import LoadError
from radixserve.ops.base import Ops
from radixserve.ops.reference import ReferenceOps


def select_ops(
    device: str,
    dtype: str,
    kernels: str,
    threads: int,
    attention_backend: str = "auto",
    graphs: bool = True,
    gpu: tuple[int, int] | None = None,
) -> Ops:
    """Open a back end. Each is imported only when chosen, so that CUDA and the CPU do not need each other.

    `gpu` is the index of the GPU to use, and the number of GPUs that this machine's ranks need. Without it,
    the current GPU is used.
    """
    if device == "auto":
        device = "cuda" if torch.cuda.is_available() and kernels in ("auto", "reference") else "cpu"
    interpreted = os.environ.get("TRITON_INTERPRET") == "1" and kernels != "reference"
    if device == "cuda" and not (torch.cuda.is_available() or interpreted):
        raise LoadError("PyTorch finds no CUDA device. Install its CUDA build, or use --device cpu.")
    if device == "cuda" and gpu and not interpreted:
        if gpu[1] > (found := torch.cuda.device_count()):
            raise LoadError(
                f"This machine's {gpu[1]} ranks need a GPU each, and PyTorch finds {found}. "
                "Lower --tp-size, or add machines with --nnodes."
            )
        torch.cuda.set_device(gpu[0])
    precision = torch.float32 if dtype == "float32" else torch.bfloat16
    if kernels == "reference":
        return ReferenceOps(torch.device(device), precision)
    if device == "cuda":
        try:
            from radixserve.ops.cuda import CudaOps
        except ImportError as error:
            raise LoadError(f"The CUDA kernels need Triton ({error}). Install the cuda extra.") from error
        return CudaOps(precision, attention_backend, graphs)
    try:
        from radixserve.ops.cpu import CpuOps
    except ImportError as error:
        raise LoadError(f"The CPU kernels are not built ({error}). Install with pip.") from error
    return CpuOps(precision, kernels, threads)
