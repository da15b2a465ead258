"""The shapes of published models, for timing with dummy weights where there is no network."""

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
SHAPES = {
    name: {"model_type": kind, "architectures": [_FAMILIES[kind]], **dict(zip(_FIELDS, sizes, strict=True))}
    for name, kind, sizes in [
        ("Qwen3-0.6B", "qwen3", (1024, 3072, 28, 16, 8, 128, 151_936, 40_960, True)),
        ("Llama-3.1-8B", "llama", (4096, 14_336, 32, 32, 8, 128, 128_256, 131_072, False)),
        ("Qwen3-32B", "qwen3", (5120, 25_600, 64, 64, 8, 128, 151_936, 40_960, False)),
    ]
}
