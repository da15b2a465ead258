"""The layers that models are built from. Each knows its size at once, and later loads, shards and packs."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Protocol

import torch
from torch import Tensor

from radixserve.models.weights import Weights
from radixserve.ops.base import Ops
from radixserve.ops.batch import Batch
from radixserve.ops.specs import DeltaHeads, Heads, Norm, Packed


@dataclass(frozen=True)
class Shard:
    """This process's share of the weights, and how to sum a tensor, in place, over all shares."""

    rank: int = 0
    size: int = 1
    all_reduce: Callable[[Tensor], None] | None = None

    def cut(self, tensor: Tensor, axis: int) -> Tensor:
        return tensor.chunk(self.size, axis)[self.rank]


class Loadable(Protocol):
    size: int  # bytes on the device

    def load(self, weights: Weights) -> None: ...


@dataclass
class Parts:
    """What a model's layers register with as they are built."""

    ops: Ops
    shard: Shard = field(default_factory=Shard)
    loadable: list[Loadable] = field(default_factory=list)
    attention: "list[PagedAttention]" = field(default_factory=list)
    recurrent: "list[DeltaRule]" = field(default_factory=list)


class RMSNorm:
    packed: Norm

    def __init__(self, parts: Parts, name: str, width: int, eps: float) -> None:
        self._device, self._name, self._width, self._eps = parts.ops.device, name, width, eps
        self.size = 4 * width
        parts.loadable.append(self)

    def load(self, weights: Weights) -> None:
        weight = weights.read(f"{self._name}.weight", (self._width,))
        self.packed = Norm(weight.to(self._device, torch.float32, copy=True), self._eps)


class Linear:
    """One product for several of the checkpoint's projections: `outputs` has each one's name and width.

    `split` is the axis that shards divide: 0 for outputs, 1 for inputs, or None for neither.
    """

    packed: Packed

    def __init__(
        self,
        parts: Parts,
        inputs: int,
        outputs: dict[str, int],
        *,
        bias: bool = False,
        gated: bool = False,
        split: int | None = None,
    ) -> None:
        self._ops, self._shard = parts.ops, Shard() if split is None else parts.shard
        self._inputs, self._outputs, self._bias, self._gated, self._split = (
            inputs,
            outputs,
            bias,
            gated,
            split,
        )
        # Shards of the inputs give partial sums, so only one may add the bias and the residual.
        self._adds = split != 1 or self._shard.rank == 0
        self.size = math.ceil(inputs * sum(outputs.values()) / self._shard.size) * self._ops.dtype.itemsize
        parts.loadable.append(self)

    def load(self, weights: Weights) -> None:
        """A matrix goes from the mapped file straight to the device, and is joined to the others there."""
        matrices, biases = [], []
        for name, width in self._outputs.items():
            matrix = weights.read(f"{name}.weight", (width, self._inputs))
            matrices.append(self._shard.cut(matrix, self._split or 0).to(self._ops.device))
            if self._bias and self._adds:
                bias = weights.read(f"{name}.bias", (width,))
                biases.append(bias if self._split else self._shard.cut(bias, 0))
        matrix = torch.cat(matrices) if len(matrices) > 1 else matrices[0]
        self.packed = self._ops.pack(matrix, torch.cat(biases) if biases else None, gated=self._gated)

    def __call__(self, x: Tensor, *, norm: RMSNorm | None = None, residual: Tensor | None = None) -> Tensor:
        y = self._ops.linear(
            x, self.packed, norm=norm.packed if norm else None, residual=residual if self._adds else None
        )
        if self._split == 1 and self._shard.all_reduce:
            self._ops.call(self._shard.all_reduce, y)
        return y


class PagedAttention:
    """Attention over the slots of one layer. The engine gives it its store."""

    store: Tensor

    def __init__(
        self, parts: Parts, heads: Heads, query_norm: RMSNorm | None, key_norm: RMSNorm | None
    ) -> None:
        self._ops, self._query_norm, self._key_norm = parts.ops, query_norm, key_norm
        size = parts.shard.size
        self.heads = replace(heads, queries=heads.queries // size, keys=heads.keys // size)
        parts.attention.append(self)

    def __call__(self, qkv: Tensor, rotary: Tensor, batch: Batch, *, outputs_only: bool) -> Tensor:
        return self._ops.attention(
            qkv,
            rotary,
            self.heads,
            self.store,
            batch,
            query_norm=self._query_norm.packed if self._query_norm else None,
            key_norm=self._key_norm.packed if self._key_norm else None,
            outputs_only=outputs_only,
        )


class DeltaRule:
    """A gated delta net over the states of one layer. The engine gives it its store."""

    heads: DeltaHeads
    store: Tensor
