"""Reads a checkpoint's configuration."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformers import AutoConfig

from radixserve.errors import LoadError, load_errors
from radixserve.models.files import read_json


@dataclass(frozen=True)
class Family:
    """How a family departs from the plain decoder."""

    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    head_norms: bool = False  # RMSNorm on each query and key head


FAMILIES: dict[str, Callable[[Any], Family]] = {
    "LlamaForCausalLM": lambda hf: Family(hf.attention_bias, hf.attention_bias, hf.mlp_bias),
    "Qwen2ForCausalLM": lambda hf: Family(qkv_bias=True),
    "Qwen3ForCausalLM": lambda hf: Family(hf.attention_bias, hf.attention_bias, head_norms=True),
}


@dataclass(frozen=True)
class ModelConfig:
    family: Family
    layers: int
    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    head_dim: int
    vocab: int
    context: int
    eps: float
    tied: bool
    rope: dict[str, Any]
    eos_ids: frozenset[int]


SIZES = (
    "hidden_size",
    "intermediate_size",
    "max_position_embeddings",
    "num_attention_heads",
    "num_hidden_layers",
    "num_key_value_heads",
    "vocab_size",
)


def transformers_config(folder: Path) -> Any:
    """transformers knows each family's defaults, and both spellings of the RoPE settings."""
    raw = read_json(folder / "config.json")
    with load_errors(f"{folder / 'config.json'} is invalid"):
        return AutoConfig.for_model(raw.pop("model_type", "(none)"), **raw)


def load_config(folder: Path) -> ModelConfig:
    raw = read_json(folder / "config.json")
    architecture = str((raw.get("architectures") or ["A model with no architectures field"])[0])
    if architecture not in FAMILIES:
        raise LoadError(f"{architecture} is not supported. These are: {', '.join(FAMILIES)}.")
    if raw.get("quantization_config"):
        raise LoadError("Quantized checkpoints are not supported. Use the model's 16-bit release.")
    hf = transformers_config(folder)
    for name in SIZES:
        if getattr(hf, name, 0) <= 0:
            raise LoadError(f"{name} in {folder / 'config.json'} must be above 0.")
    if hf.hidden_act != "silu":
        raise LoadError(f"The activation {hf.hidden_act} is not supported, only silu.")
    if "sliding_attention" in (getattr(hf, "layer_types", None) or ()):
        raise LoadError("Sliding-window layers (use_sliding_window) are not supported.")
    if hf.num_attention_heads % hf.num_key_value_heads:
        raise LoadError("num_attention_heads must be a multiple of num_key_value_heads.")

    eos_ids: set[int] = set()
    for source in (raw, read_json(folder / "generation_config.json")):
        listed = source.get("eos_token_id")
        if listed is None:
            continue
        for eos_id in listed if isinstance(listed, list) else [listed]:
            if not isinstance(eos_id, int):
                raise LoadError(f"eos_token_id must be a token id or a list of them, not {listed!r}.")
            eos_ids.add(eos_id)
    return ModelConfig(
        family=FAMILIES[architecture](hf),
        layers=hf.num_hidden_layers,
        hidden=hf.hidden_size,
        intermediate=hf.intermediate_size,
        heads=hf.num_attention_heads,
        kv_heads=hf.num_key_value_heads,
        head_dim=getattr(hf, "head_dim", None) or hf.hidden_size // hf.num_attention_heads,
        vocab=hf.vocab_size,
        context=hf.max_position_embeddings,
        eps=hf.rms_norm_eps,
        tied=hf.tie_word_embeddings,
        rope=dict(hf.rope_parameters),
        eos_ids=frozenset(eos_ids),
    )
