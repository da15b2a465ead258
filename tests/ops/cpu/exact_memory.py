"""A plugin for .ci/sanitize, which gives each buffer an allocation of its own, with no room to spare.

AddressSanitizer guards only what malloc gives, and the core's buffers are otherwise parts of large mappings.
"""

from pathlib import Path

import pytest
import torch

from radixserve.ops.cpu import _core, executor, memory

LARGEST = 64 << 20


def _reserve(size, reserve=memory.reserve):
    """A pool of the default size is half of the machine's memory, and must stay untouched."""
    return torch.zeros(size, dtype=torch.uint8) if size <= LARGEST else reserve(size)


def _kept_output(recording, rows, width, output=executor.Recording.output):
    """A recording holds only addresses, so its buffers must live as long as it does."""
    buffer = output(recording, rows, width)
    vars(recording).setdefault("kept", []).append(buffer)
    return buffer


@pytest.fixture(autouse=True, scope="session")
def _exact_memory():
    assert b"__asan_init" in Path(_core.__file__).read_bytes(), f"{_core.__file__} is not sanitized."
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(memory, "reserve", _reserve)
        patch.setattr(memory.Arena, "zeros", lambda _, shape, dtype: torch.zeros(shape, dtype=dtype))
        patch.setattr(memory.Buffers, "take", lambda _, *shape: torch.full(shape, torch.nan))
        patch.setattr(executor.Recording, "output", _kept_output)
        yield
