"""Triton kernels, one operation a file. Each computes in float32, whatever it loads and stores.

Shapes are compile-time constants, and counts that change from step to step come from the grid or from
memory. So a kernel is compiled once for a model, and a CUDA graph can replay it on any step.
"""

from collections.abc import Callable
from typing import Any

import triton

# With TRITON_INTERPRET=1, Triton runs kernels on CPU tensors, slowly. That is how they are checked in CI.
INTERPRETED: bool = triton.knobs.runtime.interpret

jit: Callable[[Callable[..., Any]], Any] = triton.jit
power_of_2: Callable[[int], int] = triton.next_power_of_2
