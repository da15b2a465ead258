"""A mixture of experts."""

from typing import Any

import torch
from torch import Tensor

from radixserve.errors import LoadError
from radixserve.models import matrices
from radixserve.models.description import MixtureConfig, ModelConfig
from radixserve.models.layers.linear import Linear, Source
from radixserve.models.layers.mlp import Mlp
from radixserve.models.layers.norm import RMSNorm
from radixserve.models.layers.parts import Parts
from radixserve.models.matrices import Matrix
from radixserve.models.weights import Weights
from radixserve.ops.specs import GROUP, Encoding, Experts


class ExpertLinear(Linear):
    """A product of every expert. A checkpoint has each one's `sources`, or all in one tensor, `fused`."""

    def __init__(
        self,
        parts: Parts,
        m: MixtureConfig,
        name: str,
        fused: str,
        inputs: int,
        sources: list[Source],
        encoding: Encoding | None,
        **options: Any,
    ) -> None:
        super().__init__(parts, inputs, sources, encoding, bias=m.expert.bias, **options)
        self._m, self._name, self._fused = m, name, f"{name}.{fused}"
        self.size *= m.count
        parts.multiplied += (m.chosen - 1) * self.outputs * len(self._columns)

    def _fused_rows(self) -> tuple[int, list[range]]:
        """How many the fused tensor has for an expert, and which of them each source stands for."""
        count, width = len(self._sources), self._sources[0].outputs
        rows, mine = range(count * width), self._sources[0].rows
        parts = [rows[i::count] if self._m.interleaved else rows[i * width :] for i in range(count)]
        return len(rows), [part[int(mine[0]) : int(mine[-1]) + 1] for part in parts]

    def _read_matrix(self, weights: Weights) -> Matrix:
        count = self._m.count
        if weights.has(f"{self._name}.0.{self._sources[0].name}.weight"):
            return matrices.stack((self._expert(weights, expert) for expert in range(count)), count)
        outputs, parts = self._fused_rows()
        if self._m.transposed and not self._encoding:
            fused = weights.matrix(self._fused, (count, self._inputs, outputs), None)
            fused = matrices.plain(fused).mT
        else:
            fused = weights.matrix(self._fused, (count, outputs, self._inputs), self._encoding)
        return matrices.join([self._placed(fused, rows) for rows in parts])

    def _expert(self, weights: Weights, expert: int) -> Matrix:
        sources = [source._replace(name=f"{self._name}.{expert}.{source.name}") for source in self._sources]
        return matrices.join([self._piece(weights, source) for source in sources])

    def _read_bias(self, weights: Weights) -> Tensor:
        outputs, parts = self._fused_rows()
        bias = weights.read(f"{self._fused}_bias", (self._m.count, outputs))
        return torch.cat([bias[:, matrices.index(rows)] for rows in parts], 1)


class Mixture:
    """Shards split each expert's width, so they all route alike and have the same work."""

    def __init__(self, parts: Parts, c: ModelConfig, m: MixtureConfig, name: str, norm: RMSNorm) -> None:
        self._ops, self._m, self._norm = parts.ops, m, norm
        router = [Source.whole(f"{name}.{m.router}", m.count)]
        if m.shared_gate:
            router.append(Source.whole(f"{name}.shared_expert_gate", 1))
        self._router = Linear(parts, c.hidden, router, bias=m.expert.bias, exact=True)
        self._shared = Mlp(parts, c, m.shared, f"{name}.shared_expert", norm) if m.shared else None

        name, width = f"{name}.experts", m.expert.width
        encoding = c.quantization.encoding(name)
        if encoding == "fp8" and m.transposed:
            raise LoadError("This family's experts are not supported in fp8. Use the model's own release.")
        if encoding == "mxfp4" and (width % GROUP[encoding] or c.hidden % GROUP[encoding]):
            raise LoadError(
                f"For mxfp4, hidden_size and the experts' width must be multiples of {GROUP[encoding]}."
            )
        mine = parts.shard.span(width, GROUP[encoding] if encoding else 1)
        gate_up = [Source("gate_proj", width, mine), Source("up_proj", width, mine)]
        self._gate_up = ExpertLinear(
            parts, m, name, "gate_up_proj", c.hidden, gate_up, encoding, activation=m.expert.activation
        )
        down = [Source.whole("down_proj", c.hidden)]
        self._down = ExpertLinear(parts, m, name, "down_proj", width, down, encoding, columns=mine)
        shared = self._shared.activations + c.hidden if self._shared else 0
        self.activations = self._router.outputs + shared + m.chosen * (3 * len(mine) + 2 * c.hidden)

    def __call__(self, x: Tensor, *, residual: Tensor | None = None) -> Tensor:
        m = self._m
        return self._ops.experts(
            x,
            self._router(x, norm=self._norm),
            Experts(m.count, m.chosen, m.weighting, self._gate_up.packed, self._down.packed),
            norm=self._norm.packed,
            shared=self._shared(x) if self._shared else None,
            residual=residual,
        )
