"""Llama 3, the plain decoder, and Llama 4."""

from dataclasses import replace
from typing import Any

from radixserve.errors import LoadError
from radixserve.models.description import AttentionConfig, BlockConfig, MixtureConfig, MlpConfig, ModelConfig
from radixserve.models.families.common import FULL, attention, layer_types, mixture, model, require, size

CHUNKED = "chunked_attention"


def llama(hf: Any) -> ModelConfig:
    require(hf, hidden_act="silu")
    block = BlockConfig(attention(hf), MlpConfig(size(hf, "intermediate_size"), bias=hf.mlp_bias))
    return model(hf, [block] * size(hf, "num_hidden_layers"))


def llama4(hf: Any) -> ModelConfig:
    require(hf, hidden_act="silu")
    if len(hf.no_rope_layers) < size(hf, "num_hidden_layers"):
        raise LoadError("no_rope_layers in config.json must list every layer, or be empty.")
    blocks = []
    for layer, kind in enumerate(layer_types(hf, FULL, CHUNKED)):
        mixer = _with_rope(hf) if hf.no_rope_layers[layer] else _without_rope(hf)  # 1 means RoPE
        if kind == CHUNKED:
            mixer = replace(mixer, window=size(hf, "attention_chunk_size"), chunked=True)
        mlp = _mixture(hf) if layer in hf.moe_layers else MlpConfig(size(hf, "intermediate_size_mlp"))
        blocks.append(BlockConfig(mixer, mlp, "feed_forward"))
    return model(hf, blocks)


def _with_rope(hf: Any) -> AttentionConfig:
    if not hf.use_qk_norm:
        return attention(hf, adjacent_pairs=True)
    # The norm follows RoPE. It can come first, since turning keeps lengths, but it undoes YaRN's factor.
    rope = hf.rope_parameters | {"attention_factor": 1}
    return attention(hf, rope, adjacent_pairs=True, head_norms="weightless")


def _without_rope(hf: Any) -> AttentionConfig:
    growth = hf.attn_scale if hf.attn_temperature_tuning else 0
    return replace(attention(hf), rope=None, growth=growth, growth_period=size(hf, "floor_scale"))


def _mixture(hf: Any) -> MixtureConfig:
    mlp = MlpConfig(size(hf, "intermediate_size"))
    return mixture(
        hf, "num_local_experts", weighting="sigmoid", expert=mlp, shared=mlp, router="router", transposed=True
    )
