"""Qwen2 and Qwen3, and the hybrids that put gated delta nets between their attention layers."""

from typing import Any

from radixserve.models.description import BlockConfig, DeltaConfig, MixtureConfig, MlpConfig, ModelConfig
from radixserve.models.families.common import (
    FULL,
    attention,
    head_counts,
    layer_types,
    mixture,
    model,
    require,
    size,
    windows,
)

LINEAR = "linear_attention"
Mlps = list[MlpConfig | MixtureConfig]


def qwen2(hf: Any) -> ModelConfig:
    return _decoder(hf, windows(hf), _dense(hf), qkv_bias=True, output_bias=False)


def qwen3(hf: Any) -> ModelConfig:
    return _decoder(hf, windows(hf), _dense(hf), head_norms="learned")


def qwen3_moe(hf: Any) -> ModelConfig:
    window = size(hf, "sliding_window") if hf.use_sliding_window else 0
    mlps = _partly_sparse(hf, shared=False)
    return _decoder(hf, [window] * len(mlps), mlps, head_norms="learned")


def qwen3_next(hf: Any) -> ModelConfig:
    return _hybrid(hf, _partly_sparse(hf, shared=True), grouped=True)


def qwen3_5(hf: Any) -> ModelConfig:
    return _hybrid(hf, _dense(hf), grouped=False)


def qwen3_5_moe(hf: Any) -> ModelConfig:
    mlp = _mixture(hf, renormalised=True, shared=True)
    return _hybrid(hf, [mlp] * size(hf, "num_hidden_layers"), grouped=False)


def _decoder(hf: Any, windows: list[int], mlps: Mlps, **departures: Any) -> ModelConfig:
    require(hf, hidden_act="silu")
    mixers = [attention(hf, window=window, **departures) for window in windows]
    return model(hf, list(map(BlockConfig, mixers, mlps)))


def _hybrid(hf: Any, mlps: Mlps, *, grouped: bool) -> ModelConfig:
    require(hf, hidden_act="silu", attn_output_gate=True)
    values, keys = head_counts(hf, "linear_num_value_heads", "linear_num_key_heads")
    key_dim, value_dim = size(hf, "linear_key_head_dim"), size(hf, "linear_value_head_dim")
    delta = DeltaConfig(keys, values, key_dim, value_dim, size(hf, "linear_conv_kernel_dim"), grouped)
    full = attention(hf, head_norms="learned", gated=True)
    mixers = [full if kind == FULL else delta for kind in layer_types(hf, FULL, LINEAR)]
    return model(hf, list(map(BlockConfig, mixers, mlps)), norm_offset=1)


def _dense(hf: Any) -> Mlps:
    return [MlpConfig(size(hf, "intermediate_size"))] * size(hf, "num_hidden_layers")


def _partly_sparse(hf: Any, *, shared: bool) -> Mlps:
    step = size(hf, "decoder_sparse_step")
    return [
        _mixture(hf, renormalised=hf.norm_topk_prob, shared=shared)
        if hf.num_experts and (layer + 1) % step == 0 and layer not in hf.mlp_only_layers
        else MlpConfig(size(hf, "intermediate_size"))
        for layer in range(size(hf, "num_hidden_layers"))
    ]


def _mixture(hf: Any, *, renormalised: bool, shared: bool) -> MixtureConfig:
    return mixture(
        hf,
        "num_experts",
        weighting="renormalised" if renormalised else "softmax",
        expert=MlpConfig(size(hf, "moe_intermediate_size")),
        shared=MlpConfig(size(hf, "shared_expert_intermediate_size")) if shared else None,
        shared_gate=shared,
    )
