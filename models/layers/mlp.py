"""The gated MLP."""

from torch import Tensor

from radixserve.models.description import MlpConfig, ModelConfig
from radixserve.models.layers.linear import Linear, Source
from radixserve.models.layers.norm import RMSNorm
from radixserve.models.layers.parts import Parts
from radixserve.ops.specs import GROUP


class Mlp:
    """Shards split its width."""

    def __init__(self, parts: Parts, c: ModelConfig, m: MlpConfig, name: str, norm: RMSNorm) -> None:
        gate, up, down = (f"{name}.{projection}_proj" for projection in ("gate", "up", "down"))
        encoding = c.quantization.encoding(down)
        mine = parts.shard.span(m.width, GROUP[encoding] if encoding else 1)
        sources = [Source(gate, m.width, mine), Source(up, m.width, mine)]
        self._norm = norm
        self._gate_up = Linear(
            parts, c.hidden, sources, c.quantization.encoding(gate, up), bias=m.bias, activation=m.activation
        )
        self._down = Linear(
            parts, m.width, [Source.whole(down, c.hidden)], encoding, columns=mine, bias=m.bias
        )
        self.activations = 3 * len(mine)

    def __call__(self, x: Tensor, *, residual: Tensor | None = None) -> Tensor:
        return self._down(self._gate_up(x, norm=self._norm), residual=residual)
