"""Norms, and the residual connection that may have one."""

from collections.abc import Callable

import torch
from torch import Tensor

from radixserve.models.description import ModelConfig
from radixserve.models.layers.parts import Parts
from radixserve.models.weights import Weights
from radixserve.ops.specs import Norm


class RMSNorm:
    """With no name, its weights are ones."""

    packed: Norm

    def __init__(self, parts: Parts, c: ModelConfig, name: str | None, width: int) -> None:
        self._device, self._c, self._name, self._width = parts.ops.device, c, name, width
        self.size = 4 * width
        parts.loadable.append(self)

    def load(self, weights: Weights) -> None:
        weight, offset = torch.ones(self._width), self._c.norm_offset
        if self._name:
            weight = weights.read(f"{self._name}.weight", (self._width,), 1 - offset).float() + offset
        self.packed = Norm(weight.to(self._device), self._c.eps)


class Residual:
    """Adds a branch to its input. The branch gives this shard's part of a sum, plus its `residual`."""

    def __init__(self, parts: Parts, norm: RMSNorm | None) -> None:
        self._ops, self._shard, self._norm = parts.ops, parts.shard, norm

    def __call__(self, x: Tensor, branch: Callable[..., Tensor]) -> Tensor:
        y = branch(residual=x if self._shard.rank == 0 and not self._norm else None)
        if self._shard.all_reduce:
            self._ops.call(self._shard.all_reduce, y)
        return self._ops.add_normed(y, self._norm.packed, x) if self._norm else y
