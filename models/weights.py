"""The sources of a model's tensors: safetensors files, or random numbers."""

import math
import zlib
from pathlib import Path
from typing import Any, Protocol

import torch
from safetensors import safe_open
from torch import Tensor

from radixserve.errors import LoadError, load_errors
from radixserve.models.files import text_name
from radixserve.ops.formats import Matrix, Shape, WeightFormat


class Weights(Protocol):
    """A checkpoint's tensors, by name."""

    def has(self, name: str) -> bool:
        """Whether the checkpoint has a tensor of this name."""

    def read(self, name: str, shape: Shape, *, typical: float = 0) -> Tensor:
        """A small tensor, such as a bias. Dummy weights fill it with `typical`."""

    def matrix(self, name: str, shape: Shape, format: WeightFormat) -> Matrix:
        """A matrix in this format, or in floats if the checkpoint has left it unquantized."""


class Safetensors:
    """A checkpoint in safetensors. Tensors that no layer asks for, such as a vision tower's, are not read."""

    # A file's pages leave the process only when it is unmapped, so the files are mapped anew after this many
    # bytes. Mapping them for every tensor would parse a header once for each of many thousand experts.
    _MAPPING_BYTES = 64 << 20

    def __init__(self, files: list[Path]) -> None:
        self._places: dict[str, tuple[Path, str]] = {}  # each tensor's file, and its name in that file
        for file in files:
            with (
                load_errors(f"{file} is damaged, or was not downloaded whole. Download it again"),
                safe_open(file, "pt") as content,
            ):
                self._places |= {text_name(key): (file, key) for key in content.keys()}  # noqa: SIM118
        self._mapped: dict[Path, Any] = {}
        self._bytes_read = 0

    def has(self, name: str) -> bool:
        return name in self._places

    def read(
        self, name: str, shape: Shape, dtypes: list[torch.dtype] | None = None, *, typical: float = 0
    ) -> Tensor:
        if name not in self._places:
            raise LoadError(f"The checkpoint lacks the tensor {name}.")
        file, key = self._places[name]
        if file not in self._mapped:
            self._mapped[file] = safe_open(file, "pt")
        tensor: Tensor = self._mapped[file].get_tensor(key)
        self._bytes_read += tensor.nbytes
        if self._bytes_read > self._MAPPING_BYTES:
            self._mapped, self._bytes_read = {}, 0
        if tensor.shape != shape:
            raise LoadError(f"{key} has the shape {tuple(tensor.shape)}, but config.json implies {shape}.")
        if dtypes and tensor.dtype not in dtypes:
            raise LoadError(f"{name} is of {tensor.dtype}, but must be of {' or '.join(map(str, dtypes))}.")
        return tensor

    def matrix(self, name: str, shape: Shape, format: WeightFormat) -> Matrix:
        return format.read(self.read, name, shape)


class DummyWeights:
    """Random weights that are the same at each start, for timing a model's shape without its checkpoint."""

    # Drawing every number would take longer than loading, so this many repeat. A prime keeps rows distinct.
    _PERIOD = 65_521
    _STD = 0.02
    # Random attention averages tokens. At full strength it would make all tokens alike within a few layers.
    # They would then all choose the same experts, which is much less work than a trained model does.
    _ATTENTION_OUTPUT_STD = _STD / 32

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def has(self, name: str) -> bool:
        return False

    def read(self, name: str, shape: Shape, *, typical: float = 0) -> Tensor:
        return torch.full(shape, float(typical))

    def matrix(self, name: str, shape: Shape, format: WeightFormat) -> Matrix:
        generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
        noise = torch.randn(self._PERIOD, generator=generator)
        std = self._ATTENTION_OUTPUT_STD if name.endswith("o_proj.weight") else self._STD
        periods = format.random(noise, std, generator)
        return Matrix(format, *map(self._tiled, periods, format.shapes(shape)))

    def _tiled(self, period: Tensor, shape: Shape) -> Tensor:
        count = math.prod(shape)
        return period.to(self._device).repeat(count // len(period) + 1)[:count].view(shape)
