"""Where a model's tensors come from."""

import math
import zlib
from pathlib import Path
from typing import Protocol

import torch
from safetensors import safe_open
from torch import Tensor

from radixserve.errors import LoadError, load_errors


class Weights(Protocol):
    def read(self, name: str, shape: tuple[int, ...]) -> Tensor: ...


class Safetensors:
    """Maps a file anew for each tensor, so that its pages leave the process along with the tensor."""

    def __init__(self, files: list[Path]) -> None:
        self._files: dict[str, Path] = {}
        for file in files:
            with (
                load_errors(f"{file} is damaged, or was not downloaded whole"),
                safe_open(file, "pt") as content,
            ):
                self._files |= dict.fromkeys(content.keys(), file)

    def read(self, name: str, shape: tuple[int, ...]) -> Tensor:
        if name not in self._files:
            raise LoadError(f"The checkpoint lacks the tensor {name}.")
        with safe_open(self._files[name], "pt") as content:
            tensor: Tensor = content.get_tensor(name)
        if tensor.shape != shape:
            raise LoadError(f"{name} has the shape {tuple(tensor.shape)}, but config.json implies {shape}.")
        return tensor


class DummyWeights:
    """Random weights, the same at each start, for timing a shape without its checkpoint."""

    _PERIOD = 65_521  # drawing every number would take longer than loading; a prime keeps rows distinct

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def read(self, name: str, shape: tuple[int, ...]) -> Tensor:
        if name.endswith("norm.weight"):
            return torch.ones(shape)
        generator, count = torch.Generator().manual_seed(zlib.crc32(name.encode())), math.prod(shape)
        noise = (0.02 * torch.randn(self._PERIOD, generator=generator)).bfloat16().to(self._device)
        return noise.repeat(count // self._PERIOD + 1)[:count].view(shape)
