"""The settings that every family spells alike, checked as they are read."""

from dataclasses import replace
from typing import Any

from radixserve.errors import LoadError
from radixserve.models.description import AttentionConfig, BlockConfig, MixtureConfig, ModelConfig, RopeConfig

FULL, SLIDING = "full_attention", "sliding_attention"


def size(hf: Any, name: str) -> int:
    value = getattr(hf, name, None)
    if not isinstance(value, int) or value <= 0:
        raise LoadError(f"{name} in config.json must be a whole number above 0, not {value}.")
    return value


def require(hf: Any, **supported: Any) -> None:
    """Refuses a setting that the operations would get wrong without a sign."""
    for name, wanted in supported.items():
        if (value := getattr(hf, name, None)) not in (wanted, None):
            raise LoadError(f"{name} of {value} in config.json is not supported, only {wanted}.")


def head_counts(hf: Any, many: str, few: str) -> tuple[int, int]:
    if size(hf, many) % size(hf, few):
        raise LoadError(f"{many} in config.json must be a multiple of {few}.")
    return size(hf, many), size(hf, few)


def layer_types(hf: Any, *supported: str) -> list[str]:
    count = size(hf, "num_hidden_layers")
    kinds: list[str] = getattr(hf, "layer_types", None) or [FULL] * count
    if len(kinds) != count or not set(kinds) <= set(supported):
        raise LoadError(f"layer_types in config.json must list {count} layers of {' or '.join(supported)}.")
    return kinds


def attention(hf: Any, rope: dict[str, Any] | None = None, **departures: Any) -> AttentionConfig:
    queries, keys = head_counts(hf, "num_attention_heads", "num_key_value_heads")
    dim = (
        size(hf, "hidden_size") // queries if getattr(hf, "head_dim", None) is None else size(hf, "head_dim")
    )
    rope = dict(rope or hf.rope_parameters)
    dims = int(dim * rope.get("partial_rotary_factor", 1))
    if dims % 2 or not 0 < dims <= dim:
        raise LoadError(f"RoPE cannot turn {dims} of {dim} dimensions. See head_dim in config.json.")
    if rope.get("rope_type") == "yarn" and rope.get("factor") is None:
        rope["factor"] = hf.max_position_embeddings / rope["original_max_position_embeddings"]
    bias = getattr(hf, "attention_bias", False)
    plain = AttentionConfig(queries, keys, dim, RopeConfig(dims, rope), qkv_bias=bias, output_bias=bias)
    return replace(plain, **departures)


def windows(hf: Any) -> list[int]:
    """Each layer's, or 0 where it sees everything."""
    return [size(hf, "sliding_window") if kind == SLIDING else 0 for kind in layer_types(hf, FULL, SLIDING)]


def mixture(hf: Any, count: str, **fields: Any) -> MixtureConfig:
    if size(hf, "num_experts_per_tok") > size(hf, count):
        raise LoadError(f"num_experts_per_tok in config.json must be at most {count}.")
    return MixtureConfig(size(hf, count), hf.num_experts_per_tok, **fields)


def model(hf: Any, blocks: list[BlockConfig], **departures: Any) -> ModelConfig:
    if not any(isinstance(block.mixer, AttentionConfig) for block in blocks):
        raise LoadError("A model needs an attention layer, and layer_types in config.json has none.")
    context, rope = size(hf, "max_position_embeddings"), hf.rope_parameters
    if rope.get("rope_type") == "yarn" and rope.get("factor"):
        # Qwen's instructions for long contexts add YaRN, and leave max_position_embeddings as it was.
        context = max(context, int(rope["factor"] * rope["original_max_position_embeddings"]))
    return ModelConfig(
        blocks, size(hf, "hidden_size"), size(hf, "vocab_size"), context, hf.rms_norm_eps, **departures
    )
