"""Attention, with its projections."""

import torch
from torch import Tensor

from radixserve.models.description import AttentionConfig, ModelConfig
from radixserve.models.layers.linear import Linear, Source
from radixserve.models.layers.norm import RMSNorm
from radixserve.models.layers.parts import Parts, Shard
from radixserve.models.matrices import index
from radixserve.models.weights import Weights
from radixserve.ops.batch import Batch
from radixserve.ops.specs import Heads, Norm


def _sources(a: AttentionConfig, name: str, shard: Shard) -> list[Source]:
    """q, k and v, and then the gates, which a checkpoint keeps after each head's query."""

    def source(projection: str, heads: int, *, turns: bool = False, part: int = 0, of: int = 1) -> Source:
        mine = shard.heads(heads) if projection == "q_proj" else shard.key_heads(heads)
        rows = torch.arange(heads * of * a.dim).view(heads, of, a.dim)[index(mine), part]
        if turns and a.adjacent_pairs:  # Scores stay the same if queries and keys are permuted alike.
            rows = rows.view(len(rows), -1, 2).mT
        return Source(f"{name}.{projection}", heads * of * a.dim, rows.flatten())

    q = source("q_proj", a.queries, turns=True, of=1 + a.gated)
    gates = [source("q_proj", a.queries, part=1, of=2)] if a.gated else []
    return [q, source("k_proj", a.keys, turns=True), source("v_proj", a.keys), *gates]


class Sinks:
    logits: Tensor

    def __init__(self, parts: Parts, name: str, heads: int) -> None:
        self._device, self._name, self._heads = parts.ops.device, name, heads
        self._mine = parts.shard.span(heads)
        self.size = 4 * len(self._mine)
        parts.loadable.append(self)

    def load(self, weights: Weights) -> None:
        logits = weights.read(self._name, (self._heads,))[index(self._mine)]
        self.logits = logits.to(self._device, torch.float32, copy=True)


class Attention:
    """Shards split its heads. `output` projects what a call returns."""

    store: Tensor

    def __init__(self, parts: Parts, c: ModelConfig, a: AttentionConfig, name: str, norm: RMSNorm) -> None:
        self._ops, self._norm, shard = parts.ops, norm, parts.shard
        self.heads = Heads(
            len(shard.heads(a.queries)),
            len(shard.key_heads(a.keys)),
            a.dim,
            pool="window" if a.window else "full",
            window=a.window,
            chunked=a.chunked,
            scale=a.scale,
            gated=a.gated,
            growth=a.growth,
            growth_period=a.growth_period,
        )
        sources, width, encoding = _sources(a, name, shard), a.queries * a.dim, c.quantization.encoding
        self._qkv = Linear(parts, c.hidden, sources, encoding(*(s.name for s in sources)), bias=a.qkv_bias)
        self._head_norms = [
            RMSNorm(parts, c, f"{name}.{module}" if a.head_norms == "learned" else None, a.dim)
            for module in (("q_norm", "k_norm") if a.head_norms else ())
        ]
        self._sinks = Sinks(parts, f"{name}.sinks", a.queries) if a.sinks else None
        output = Source.whole(f"{name}.o_proj", c.hidden)
        self.output = Linear(
            parts, width, [output], encoding(output.name), columns=shard.span(width), bias=a.output_bias
        )
        self.activations = self._qkv.outputs + 2 * self.heads.queries * a.dim
        parts.attention.append(self)

    def __call__(self, x: Tensor, rotary: Tensor | None, batch: Batch, *, outputs_only: bool) -> Tensor:
        norms: list[Norm | None] = [norm.packed for norm in self._head_norms]
        query_norm, key_norm = norms or (None, None)
        return self._ops.attention(
            self._qkv(x, norm=self._norm),
            rotary,
            self.heads,
            self.store,
            batch,
            query_norm=query_norm,
            key_norm=key_norm,
            sinks=self._sinks.logits if self._sinks else None,
            outputs_only=outputs_only,
        )
