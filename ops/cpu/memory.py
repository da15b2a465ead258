"""Memory for weights, KV caches and activations."""

import contextlib
import math
import mmap
import weakref
from collections import defaultdict

import numpy as np
import torch
from torch import Tensor

HUGE_PAGE = 2 << 20
CACHE_LINE = 64
ARENA_BYTES = 256 << 20


def reserve(size: int) -> Tensor:
    """Zeroed bytes on huge pages. A page takes memory only once it is touched."""
    region = mmap.mmap(-1, size + HUGE_PAGE, flags=mmap.MAP_PRIVATE)
    with contextlib.suppress(OSError):  # Linux may have been built without huge pages.
        region.madvise(mmap.MADV_HUGEPAGE)
    data = torch.frombuffer(region, dtype=torch.uint8)
    return data[-data.data_ptr() % HUGE_PAGE :][:size]


class Arena:
    """Allocates weights end to end, so that small ones share huge pages."""

    def __init__(self) -> None:
        self._rest = torch.empty(0, dtype=torch.uint8)

    def zeros(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        if size > len(self._rest):
            self._rest = reserve(max(size, ARENA_BYTES))
        taken, self._rest = self._rest[:size], self._rest[size + -size % CACHE_LINE :]
        return taken.view(dtype).view(shape)


class Buffers:
    """Allocates activations. A buffer that no tensor refers to is reused, so it stays in the CPU's cache."""

    def __init__(self) -> None:
        self._free: defaultdict[int, list[np.ndarray]] = defaultdict(list)

    def take(self, rows: int, width: int) -> Tensor:
        """An uninitialised float32 tensor of [rows, width]."""
        free, size = self._free[width], rows * width
        fitting = [i for i, buffer in enumerate(free) if len(buffer) >= size]
        # Rows are rounded up to a power of two, so that a growing batch leaves few small buffers behind.
        capacity = width << max(rows - 1, 0).bit_length()
        buffer = free.pop(fitting[-1]) if fitting else reserve(4 * capacity).view(torch.float32).numpy()
        view = buffer[:size].reshape(rows, width)
        weakref.finalize(view, free.append, buffer)
        return torch.from_numpy(view)
