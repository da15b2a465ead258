"""gpt-oss: windows, sinks, and experts with biases."""

from typing import Any

from radixserve.models.description import BlockConfig, MlpConfig, ModelConfig
from radixserve.models.families.common import attention, mixture, model, require, size, windows


def gpt_oss(hf: Any) -> ModelConfig:
    require(hf, hidden_act="silu", swiglu_limit=7, swiglu_alpha=1.702)
    mlp = mixture(
        hf,
        "num_local_experts",
        weighting="renormalised",
        expert=MlpConfig(size(hf, "intermediate_size"), "clamped", bias=True),
        router="router",
        transposed=True,
        interleaved=True,
    )
    return model(hf, [BlockConfig(attention(hf, window=window, sinks=True), mlp) for window in windows(hf)])
