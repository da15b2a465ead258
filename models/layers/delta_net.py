"""The gated delta net, with its projections."""

from typing import NamedTuple

import torch
from torch import Tensor

from radixserve.models.description import DeltaConfig, ModelConfig
from radixserve.models.layers.linear import Linear, Source
from radixserve.models.layers.norm import RMSNorm
from radixserve.models.layers.parts import Parts
from radixserve.models.matrices import index
from radixserve.models.weights import Weights
from radixserve.ops.batch import Batch
from radixserve.ops.specs import DeltaHeads, DeltaWeights, Norm


class Part(NamedTuple):
    """Of a projection: so many rows for each of its heads."""

    heads: int
    dim: int
    mine: range


def _source(name: str, kinds: list[Part], d: DeltaConfig, *, grouped: bool) -> Source:
    """A projection of several parts, with one part after another."""
    widths = [kind.heads // d.keys * kind.dim for kind in kinds]  # for each key head
    rows = torch.arange(d.keys * sum(widths))
    if grouped:
        parts = rows.view(d.keys, -1).split_with_sizes(widths, 1)
    else:
        parts = tuple(part.view(d.keys, -1) for part in rows.split_with_sizes([d.keys * w for w in widths]))
    mine = [part.reshape(k.heads, k.dim)[index(k.mine)] for part, k in zip(parts, kinds, strict=True)]
    return Source(name, len(rows), torch.cat([part.flatten() for part in mine]))


class DeltaNet:
    """Shards split its value heads, each with its key head. `output` projects what a call returns."""

    store: Tensor
    _weights: DeltaWeights

    def __init__(self, parts: Parts, c: ModelConfig, d: DeltaConfig, name: str, norm: RMSNorm) -> None:
        self._ops, self._d, self._name, self._eps, self._norm = parts.ops, d, name, c.eps, norm
        shard, width = parts.shard, d.values * d.value_dim
        self._values = shard.heads(d.values)
        key = Part(d.keys, d.key_dim, shard.key_heads(d.keys))
        value, gate = Part(d.values, d.value_dim, self._values), Part(d.values, 1, self._values)
        self.heads = h = DeltaHeads(len(key.mine), len(value.mine), d.key_dim, d.value_dim, d.taps)
        qkv = [key, key, value]
        self._channels = _source(f"{name}.conv1d.weight", qkv, d, grouped=False)

        def sources(**kinds: list[Part]) -> list[Source]:
            return [_source(f"{name}.in_proj_{n}", each, d, grouped=d.grouped) for n, each in kinds.items()]

        qkvz = sources(qkvz=[*qkv, value]) if d.grouped else sources(qkv=qkv, z=[value])
        ba = sources(ba=[gate, gate]) if d.grouped else sources(b=[gate], a=[gate])
        encoding, output = c.quantization.encoding, Source.whole(f"{name}.out_proj", c.hidden)
        self._qkvz = Linear(parts, c.hidden, qkvz, encoding(*(source.name for source in qkvz)))
        self._ba = Linear(parts, c.hidden, ba, exact=True)
        self.output = Linear(parts, width, [output], encoding(output.name), columns=shard.span(width))
        self.size = 4 * (h.taps * h.channels + 2 * h.values + h.value_dim)
        # What the convolution and the recurrence hand on is float32, and so counts twice.
        self.activations = 3 * self._qkvz.outputs + self._ba.outputs + h.values * h.value_dim
        parts.loadable.append(self)
        parts.recurrent.append(self)

    def load(self, weights: Weights) -> None:
        d, name, channels, mine = self._d, self._name, self._channels, index(self._values)
        convolution = weights.read(channels.name, (channels.outputs, 1, d.taps), 1 / d.taps)
        tensors = (
            convolution[index(channels.rows), 0].T.contiguous(),
            -weights.read(f"{name}.A_log", (d.values,))[mine].float().exp(),
            weights.read(f"{name}.dt_bias", (d.values,), -3)[mine],
            weights.read(f"{name}.norm.weight", (d.value_dim,), 1),  # This norm alone has no offset.
        )
        convolution, rate, bias, norm = (x.to(self._ops.device, torch.float32, copy=True) for x in tensors)
        self._weights = DeltaWeights(convolution, rate, bias, Norm(norm, self._eps))

    def __call__(self, x: Tensor, rotary: Tensor | None, batch: Batch, *, outputs_only: bool) -> Tensor:
        qkvz, ba = self._qkvz(x, norm=self._norm), self._ba(x, norm=self._norm)
        y = self._ops.delta_net(qkvz, ba, self.heads, self._weights, self.store, batch)
        return self._ops.take_outputs(y, batch) if outputs_only else y
