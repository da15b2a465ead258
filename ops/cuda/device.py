"""Copies, waits and graphs. Nothing here makes the host wait for the GPU, except a fence."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from radixserve.ops import host

# Triton compiles a kernel anew for a pointer that is not aligned to 16 bytes.
ALIGN_WORDS = 4


class Gpu:
    def __init__(self) -> None:
        self.device = torch.device("cuda", torch.cuda.current_device())
        properties: Any = torch.cuda.get_device_properties(self.device)
        self.name: str = properties.name
        self.multiprocessors: int = properties.multi_processor_count
        self.shared_bytes: int = properties.shared_memory_per_block_optin
        self._graph_memory = torch.cuda.graph_pool_handle()  # Graphs run one at a time, so they share it.

    def free_memory(self) -> int:
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(self.device)[0]

    def staging(self, words: int) -> Tensor:
        """Pinned memory, which PyTorch hands out again only once the copies that read it are done."""
        torch.cuda.set_device(self.device)  # Each thread has its own, and every step starts here.
        return torch.empty(words, dtype=torch.int32, pin_memory=True)

    def fence(self) -> Callable[[], None]:
        event = torch.cuda.current_stream(self.device).record_event()
        wait: Callable[[], None] = event.synchronize
        return wait

    def capture(self, run: Callable[[], Tensor]) -> Callable[[], Tensor]:
        """Record the kernels that `run` launches. The result replays them, on the same addresses."""
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, self._graph_memory, capture_error_mode="thread_local"):
            result = run()

        def replay() -> Tensor:
            graph.replay()
            return result

        return replay

    def upload(
        self, arrays: Sequence[NDArray[Any]], rooms: Sequence[int] = (), into: Tensor | None = None
    ) -> list[Tensor]:
        """Arrays of int32 or float32, flattened, in one copy.

        With `rooms`, they get those lengths, and so fixed addresses in `into`. All but the last are
        filled up with zeros.
        """
        lengths = rooms or [array.size for array in arrays]
        offsets = [0]
        for length in lengths:
            offsets.append(offsets[-1] + length + -length % ALIGN_WORDS)
        staged = self.staging(offsets[-2] + arrays[-1].size)
        words = staged.numpy()
        words[: offsets[-2]] = 0
        if into is None:
            into = torch.empty(offsets[-1], dtype=torch.int32, device=self.device)
        views = []
        for array, offset, length in zip(arrays, offsets, lengths, strict=False):
            floats = array.dtype.kind == "f"
            # An array that outgrows its room fails here, and does not spill into the next.
            words[offset : offset + length][: array.size].view(np.float32 if floats else np.int32)[:] = (
                array.ravel()
            )
            view = into[offset : offset + length]
            views.append(view.view(torch.float32) if floats else view)
        into[: len(staged)].copy_(staged, non_blocking=True)
        return views


class Interpreter(Gpu):
    """Host memory in place of a GPU's, for kernels that Triton interprets."""

    def __init__(self) -> None:
        self.device, self.name = torch.device("cpu"), "Triton's interpreter"
        self.multiprocessors, self.shared_bytes = 2, 0

    def free_memory(self) -> int:
        return host.free_memory()

    def staging(self, words: int) -> Tensor:
        return torch.empty(words, dtype=torch.int32)

    def fence(self) -> Callable[[], None]:
        return lambda: None

    def capture(self, run: Callable[[], Tensor]) -> Callable[[], Tensor]:
        return run
