"""The shapes of published models, for timing with dummy weights where there is no network."""

from typing import Any

_FIELDS = (
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
    "vocab_size",
    "max_position_embeddings",
    "tie_word_embeddings",
)
_FAMILIES = {"llama": "LlamaForCausalLM", "qwen3": "Qwen3ForCausalLM"}
SHAPES: dict[str, dict[str, Any]] = {
    name: {"model_type": kind, "architectures": [_FAMILIES[kind]], **dict(zip(_FIELDS, sizes, strict=True))}
    for name, kind, sizes in [
        ("Qwen3-0.6B", "qwen3", (1024, 3072, 28, 16, 8, 128, 151_936, 40_960, True)),
        ("Llama-3.1-8B", "llama", (4096, 14_336, 32, 32, 8, 128, 128_256, 131_072, False)),
        ("Qwen3-32B", "qwen3", (5120, 25_600, 64, 64, 8, 128, 151_936, 40_960, False)),
    ]
}
DENSE = list(SHAPES)

SHAPES["gpt-oss-20b"] = {
    "model_type": "gpt_oss",
    "architectures": ["GptOssForCausalLM"],
    **dict(zip(_FIELDS, (2880, 2880, 24, 64, 8, 64, 201_088, 131_072, False), strict=True)),
    "layer_types": ["sliding_attention", "full_attention"] * 12,
    "sliding_window": 128,
    "attention_bias": True,
    "num_local_experts": 32,
    "num_experts_per_tok": 4,
    "rope_theta": 150_000,
    "quantization_config": {
        "quant_method": "mxfp4",
        "modules_to_not_convert": [
            "model.layers.*.self_attn",
            "model.layers.*.mlp.router",
            "model.embed_tokens",
            "lm_head",
        ],
    },
}
SHAPES["Qwen3.5-35B-A3B"] = {
    "model_type": "qwen3_5_moe",
    "architectures": ["Qwen3_5MoeForConditionalGeneration"],
    "tie_word_embeddings": False,
    "text_config": {
        "model_type": "qwen3_5_moe_text",
        "hidden_size": 2048,
        "num_hidden_layers": 40,
        "layer_types": (["linear_attention"] * 3 + ["full_attention"]) * 10,
        "num_attention_heads": 16,
        "num_key_value_heads": 2,
        "head_dim": 256,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 32,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_conv_kernel_dim": 4,
        "num_experts": 256,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512,
        "vocab_size": 248_320,
        "max_position_embeddings": 262_144,
    },
}
