"""Gemma 3: norms on both sides of each branch, and a RoPE of their own for sliding layers."""

from typing import Any

from radixserve.models.description import BlockConfig, MlpConfig, ModelConfig
from radixserve.models.families.common import FULL, SLIDING, attention, model, require, size, windows


def gemma3(hf: Any) -> ModelConfig:
    require(hf, hidden_activation="gelu_pytorch_tanh", use_bidirectional_attention=False)
    require(hf, attn_logit_softcapping=None, final_logit_softcapping=None)
    mlp, scale = MlpConfig(size(hf, "intermediate_size"), "gelu"), size(hf, "query_pre_attn_scalar") ** -0.5
    blocks = []
    for window in windows(hf):
        rope = hf.rope_parameters[SLIDING if window else FULL]
        blocks.append(BlockConfig(attention(hf, rope, window=window, scale=scale, head_norms="learned"), mlp))
    return model(hf, blocks, norm_offset=1, post_norms=True, embedding_scale=size(hf, "hidden_size") ** 0.5)
