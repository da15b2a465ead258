"""Where a model's tensors come from."""

import math
import zlib
from pathlib import Path
from typing import Any, Protocol

import torch
from safetensors import safe_open
from torch import Tensor

from radixserve.errors import LoadError, load_errors
from radixserve.models.files import text_name
from radixserve.models.matrices import Matrix, plain
from radixserve.models.quantization import FP8_BLOCK
from radixserve.ops.specs import GROUP, Encoding, Quantized

Shape = tuple[int, ...]


class Weights(Protocol):
    def has(self, name: str) -> bool: ...

    def read(self, name: str, shape: Shape, typical: float = 0) -> Tensor:
        """A small tensor. `typical` is a value that could stand in for each of its numbers."""

    def matrix(self, name: str, shape: Shape, encoding: Encoding | None) -> Matrix:
        """Plain if no encoding is asked for, or if the checkpoint has left it so."""


class Safetensors:
    """Tensors that no layer asks for, such as a vision tower's, are never read."""

    # A file's pages leave the process only with its mapping, so it is mapped anew after so many bytes.
    # Doing that for each tensor would parse its header once for each of many thousand experts.
    _MAPPING_BYTES = 64 << 20

    def __init__(self, files: list[Path]) -> None:
        self._places: dict[str, tuple[Path, str]] = {}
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

    def read(self, name: str, shape: Shape, typical: float = 0) -> Tensor:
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
        return tensor

    def matrix(self, name: str, shape: Shape, encoding: Encoding | None) -> Matrix:
        if encoding == "mxfp4":
            groups = (*shape[:-1], shape[-1] // GROUP[encoding])
            blocks = self._typed(f"{name}_blocks", (*groups, GROUP[encoding] // 2), torch.uint8)
            return Quantized(encoding, blocks.flatten(-2), self._typed(f"{name}_scales", groups, torch.uint8))
        floats = torch.bfloat16, torch.float16, torch.float32
        matrix = self._typed(name, shape, *floats, torch.float8_e4m3fn)
        if matrix.dtype in floats:
            return matrix
        grid = (*shape[:-2], *(-(-side // FP8_BLOCK) for side in shape[-2:]))
        scales = self._typed(f"{name}_scale_inv", grid, *floats).float()
        by_row = scales[..., torch.arange(shape[-2]) // FP8_BLOCK, :]
        quantized = Quantized("fp8", matrix.view(torch.uint8), by_row)
        return quantized if encoding else plain(quantized)

    def _typed(self, name: str, shape: Shape, *dtypes: torch.dtype) -> Tensor:
        tensor = self.read(name, shape)
        if tensor.dtype not in dtypes:
            raise LoadError(f"{name} is of {tensor.dtype}, but must be of {' or '.join(map(str, dtypes))}.")
        return tensor


class DummyWeights:
    """Random weights, the same at each start, for timing a shape without its checkpoint."""

    _PERIOD = 65_521  # drawing every number would take longer than loading; a prime keeps rows distinct
    _SPREAD = 0.02
    # Random attention averages tokens. At full strength it makes them all alike within a few layers,
    # and then they all choose the same experts, which is much less work than a trained model's.
    _ATTENTION_SPREAD = _SPREAD / 32
    _E2M1_SPREAD = 2.9  # of its sixteen values

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def has(self, name: str) -> bool:
        return False

    def read(self, name: str, shape: Shape, typical: float = 0) -> Tensor:
        return torch.full(shape, float(typical))

    def matrix(self, name: str, shape: Shape, encoding: Encoding | None) -> Matrix:
        generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
        noise = torch.randn(self._PERIOD, generator=generator)
        spread = self._ATTENTION_SPREAD if name.endswith("o_proj.weight") else self._SPREAD
        if encoding is None:
            return self._tiled((spread * noise).bfloat16(), shape)
        groups = (*shape[:-1], -(-shape[-1] // GROUP[encoding]))
        if encoding == "fp8":
            data = self._tiled(noise.to(torch.float8_e4m3fn).view(torch.uint8), shape)
            return Quantized(encoding, data, self._tiled(torch.full_like(noise, spread), groups))
        pairs = torch.randint(256, noise.shape, generator=generator, dtype=torch.uint8)
        scale = torch.full_like(pairs, 127 + round(math.log2(spread / self._E2M1_SPREAD)))
        data = self._tiled(pairs, (*shape[:-1], shape[-1] // 2))
        return Quantized(encoding, data, self._tiled(scale, groups))

    def _tiled(self, period: Tensor, shape: Shape) -> Tensor:
        count = math.prod(shape)
        return period.to(self._device).repeat(count // len(period) + 1)[:count].view(shape)
