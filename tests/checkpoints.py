"""Tiny checkpoints, written by transformers."""

import itertools
import json

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers.convert_slow_tokenizer import bytes_to_unicode

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"

# Token i is byte i, and these follow.
BOS, EOS, END_OF_TURN = 256, 257, 258
VOCAB = 261  # no multiple of any vector, and larger than the tokenizer's
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}"
    "{% if m.content == 'refuse' %}{{ raise_exception('no refusing') }}{% endif %}"
    "[{{ m.role }}]{{ m.content }}{% endfor %}"
)

LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 5000.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
FAMILIES = {
    "llama3": ("llama", {"rope_parameters": LLAMA3_ROPE, "tie_word_embeddings": True}),
    "llama-biased": (
        "llama",
        {
            "attention_bias": True,
            "mlp_bias": True,
            "num_key_value_heads": 4,
            "rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 1000.0},
        },
    ),
    "qwen2": ("qwen2", {"hidden_size": 112, "num_attention_heads": 14, "sliding_window": 16}),
    "qwen3": ("qwen3", {"head_dim": 48, "tie_word_embeddings": True}),
}


def save_tokenizer(folder):
    backend = Tokenizer(models.BPE({piece: byte for byte, piece in bytes_to_unicode().items()}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(["<s>", "</s>", "<eot>"])
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", BOS)])
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=TEMPLATE
    ).save_pretrained(folder)


def random_model(family, **changes):
    """Norms and biases are random too, since ones and zeros would hide a missing one."""
    model_type, settings = FAMILIES[family]
    sizes = {
        "vocab_size": VOCAB,
        "hidden_size": 72,
        "intermediate_size": 102,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 1024,
        "bos_token_id": BOS,
        "eos_token_id": EOS,
    }
    config = transformers.AutoConfig.for_model(model_type, **{**sizes, **settings, **changes})
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
    generator = torch.Generator().manual_seed(0)
    for name, parameter in model.named_parameters():
        noise = torch.randn(parameter.shape, generator=generator)
        parameter.data = (1 + 0.3 * noise if "norm" in name else 0.15 * noise).bfloat16().float()
    return model


def save(model, folder, **options):
    model.save_pretrained(folder, **options)
    save_tokenizer(folder)
    return folder


def save_scripted(folder, scripts):
    """A model whose next token depends on the last alone: it follows `scripts`, or repeats itself."""
    model = random_model("llama3", hidden_size=264, tie_word_embeddings=False, max_position_embeddings=2**17)
    following = {token: token for token in range(VOCAB)}
    for script in scripts:
        following.update(itertools.pairwise(script))
    for name, parameter in model.named_parameters():
        parameter.data.fill_("norm" in name)
    model.model.embed_tokens.weight.data = torch.eye(VOCAB, 264)
    for token, successor in following.items():
        model.lm_head.weight.data[successor, token] = 1
    save(model, folder)
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [EOS, END_OF_TURN]}))
    return folder
