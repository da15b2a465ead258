"""What a model is made of, as plain data. Imports no torch."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

from radixserve.models.quantization import Quantization

if TYPE_CHECKING:
    from radixserve.ops.specs import Activation


@dataclass(frozen=True)
class RopeConfig:
    dims: int  # of a head that rotate, from its start
    settings: dict[str, Any] = field(hash=False)  # as in config.json's rope_parameters


@dataclass(frozen=True)
class AttentionConfig:
    """The fields from `window` on are those of `Heads`."""

    queries: int
    keys: int
    dim: int
    rope: RopeConfig | None
    adjacent_pairs: bool = False  # whether RoPE pairs dimension 2i with 2i + 1, and not i with i + dim / 2
    qkv_bias: bool = False
    output_bias: bool = False
    head_norms: Literal["learned", "weightless"] | None = None  # on each query and key
    sinks: bool = False
    window: int = 0
    chunked: bool = False
    scale: float = 0
    gated: bool = False
    growth: float = 0
    growth_period: int = 1


@dataclass(frozen=True)
class DeltaConfig:
    keys: int
    values: int
    key_dim: int
    value_dim: int
    taps: int
    grouped: bool  # whether the checkpoint's input projections are laid out by key head


@dataclass(frozen=True)
class MlpConfig:
    width: int
    activation: "Activation" = "silu"
    bias: bool = False


@dataclass(frozen=True)
class MixtureConfig:
    count: int
    chosen: int
    weighting: Literal["softmax", "renormalised", "sigmoid"]
    expert: MlpConfig  # If it has biases, so has the router.
    shared: MlpConfig | None = None
    shared_gate: bool = False
    router: str = "gate"  # its name in the checkpoint
    transposed: bool = False  # whether fused 16-bit experts are stored as [experts, inputs, outputs]
    interleaved: bool = False  # whether fused experts' gates and values alternate


@dataclass(frozen=True)
class BlockConfig:
    mixer: AttentionConfig | DeltaConfig
    mlp: MlpConfig | MixtureConfig
    mlp_name: str = "mlp"


@dataclass(frozen=True)
class ModelConfig:
    blocks: list[BlockConfig]
    hidden: int
    vocab: int
    context: int
    eps: float
    norm_offset: float = 0  # added to norms' weights
    post_norms: bool = False  # whether each branch's result is normed too
    embedding_scale: float = 1
    tied: bool = False
    eos_ids: frozenset[int] = frozenset()
    quantization: Quantization = field(default_factory=Quantization)
