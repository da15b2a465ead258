"""What operations are given besides activations: layers' shapes and weights."""

from dataclasses import dataclass
from typing import Literal

from torch import Tensor

# How a gated weight joins its gates g and values v:
#   silu     g * sigmoid(g) * v
#   gelu     gelu(g) * v, in the tanh form
#   clamped  g * sigmoid(CLAMPED_SLOPE * g) * (v + 1), with g at most CLAMP, and v within CLAMP of 0
Activation = Literal["silu", "gelu", "clamped"]
CLAMP, CLAMPED_SLOPE = 7.0, 1.702

Encoding = Literal["mxfp4", "fp8"]
GROUP: dict[Encoding, int] = {"mxfp4": 32, "fp8": 128}  # inputs that share a scale


@dataclass(frozen=True)
class Quantized:
    """A weight of [outputs, inputs], or of [experts, outputs, inputs]. Each row has scales of its own.

    mxfp4: a byte is two E2M1 numbers, the low half first. A scale is a byte s, and means 2 ** (s - 127).
    fp8: a byte is one E4M3 number. Scales are float32, and a row's last group may be short.
    """

    encoding: Encoding
    data: Tensor  # uint8 [..., outputs, bytes]
    scales: Tensor  # [..., outputs, groups]

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.data.shape[:-1], self.data.shape[-1] * (2 if self.encoding == "mxfp4" else 1)


@dataclass(frozen=True)
class Packed:
    """A linear layer's weights, in a layout that only the Ops that packed them knows."""

    weight: Tensor
    bias: Tensor | None
    inputs: int
    outputs: int
    gated: bool
    activation: Activation = "silu"
    encoding: Encoding | Literal["int8"] | None = None
    scales: Tensor | None = None


@dataclass(frozen=True)
class Norm:
    """An RMSNorm."""

    weight: Tensor  # float32
    eps: float


@dataclass(frozen=True)
class Heads:
    """The shape of an attention layer, and the pool whose slot table it follows."""

    queries: int
    keys: int
    dim: int
    pool: str = "full"
    window: int = 0  # keys that a query sees, its own included; 0 for all
    chunked: bool = False  # if so, a query at p sees back to p // window * window instead
    scale: float = 0  # of the scores; 0 for dim ** -0.5
    gated: bool = False  # whether the result is scaled by sigmoid(gates)
    # A query at p is scaled by 1 + growth * ln(1 + (p + 1) // growth_period).
    growth: float = 0
    growth_period: int = 1

    @property
    def score_scale(self) -> float:
        return self.scale or float(self.dim**-0.5)


@dataclass(frozen=True)
class Experts:
    """Each token goes to the `chosen` experts with the highest logits.

    softmax: each result is weighted by a softmax over all experts' logits.
    renormalised: by a softmax over those chosen.
    sigmoid: each expert's input is scaled by the sigmoid of its logit, and the results are just added.
    """

    count: int
    chosen: int
    weighting: Literal["softmax", "renormalised", "sigmoid"]
    gate_up: Packed
    down: Packed


@dataclass(frozen=True)
class DeltaHeads:
    """The shape of a gated delta net. Value head j reads key head j // (values // keys)."""

    keys: int
    values: int
    key_dim: int
    value_dim: int
    taps: int  # of the convolution

    @property
    def channels(self) -> int:
        return 2 * self.keys * self.key_dim + self.values * self.value_dim

    @property
    def state_size(self) -> int:
        """Numbers in a state: a matrix for each value head, and the convolution's last inputs."""
        return self.values * self.key_dim * self.value_dim + (self.taps - 1) * self.channels


@dataclass(frozen=True)
class DeltaWeights:
    """All float32. A state decays by exp(rate * softplus(a + bias)) each token."""

    convolution: Tensor  # [taps, channels], the newest input's last
    rate: Tensor  # [values], negative
    bias: Tensor  # [values]
    norm: Norm  # of each value head's result
