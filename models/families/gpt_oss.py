"""gpt-oss: sliding windows, attention sinks, and experts with biases."""

from typing import Any

from radixserve.models.description import BlockConfig, MlpConfig, ModelConfig
from radixserve.models.families.common import attention, attention_spec, model, moe, require, size, windows
from radixserve.models.families.llama import EXPERT_NAMES, LLAMA

GPT_OSS = LLAMA.extended(
    {
        "sinks": "{attention}.sinks",
        "router": "{mlp}.router",
        **EXPERT_NAMES,
        "fused_gate_up_bias": "{fused_gate_up}_bias",
        "fused_down_bias": "{fused_down}_bias",
    },
    experts_transposed=True,
    experts_interleaved=True,
)


def gpt_oss(hf: Any) -> ModelConfig:
    require(hf, hidden_act="silu", swiglu_limit=7, swiglu_alpha=1.702)
    expert = MlpConfig(size(hf, "intermediate_size"), "clamped", bias=True)
    mlp = moe(hf, "num_local_experts", weighting="renormalised", expert=expert)
    specs = [attention_spec(hf, window=window) for window in windows(hf)]
    return model(hf, [BlockConfig(attention(hf, spec, sinks=True), mlp) for spec in specs], GPT_OSS)
