"""write_gguf.py CHECKPOINT OUT: SmolLM2's weights as float16 GGUF, which is what OpenVINO GenAI reads."""

import json
import sys
from pathlib import Path

import gguf
from safetensors.torch import load_file

CONFIG_KEYS = {
    "block_count": "num_hidden_layers",
    "bos_token_id": "bos_token_id",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "eos_token_id": "eos_token_id",
    "feed_forward_length": "intermediate_size",
    "head_count": "num_attention_heads",
    "head_count_kv": "num_key_value_heads",
    "layer_norm_rms_eps": "rms_norm_eps",
    "rope_freq_base": "rope_theta",
    "vocab_size": "vocab_size",
}


def convert(folder: Path, target: Path) -> None:
    config, tokenizer, settings = (
        json.loads((folder / f"{name}.json").read_bytes())
        for name in ("config", "tokenizer", "tokenizer_config")
    )
    head_dim = config["hidden_size"] // config["num_attention_heads"]
    ids, merges = tokenizer["model"]["vocab"], tokenizer["model"]["merges"]
    pieces = sorted(ids, key=ids.get)
    control = {added["content"] for added in tokenizer["added_tokens"] if added["special"]}
    metadata = {
        **{key: config[source] for key, source in CONFIG_KEYS.items()},
        "name": "model",
        "file_type": gguf.LlamaFileType.MOSTLY_F16,
        "rope_dimension_count": head_dim,
        "tokenizer_model": "gpt2",
        "tokenizer_pre": "smollm",
        "token_list": pieces,
        "token_types": [gguf.TokenType["CONTROL" if piece in control else "NORMAL"] for piece in pieces],
        "token_merges": [" ".join(merge) if isinstance(merge, list) else merge for merge in merges],
        "add_bos_token": False,
        "chat_template": settings["chat_template"],
    }
    writer = gguf.GGUFWriter(target, "llama")
    for key, value in metadata.items():
        getattr(writer, f"add_{key}")(value)

    renamed = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, tensor in load_file(folder / "model.safetensors").items():
        if "q_proj" in name or "k_proj" in name:  # GGUF's RoPE pairs neighbouring rows.
            tensor = tensor.unflatten(0, (-1, 2, head_dim // 2)).swapaxes(1, 2).flatten(0, 2)
        stored = tensor.half() if tensor.ndim == 2 else tensor.float()
        writer.add_tensor(renamed.get_name(name, try_suffixes=[".weight"]), stored.numpy())
    for write in (writer.write_header_to_file, writer.write_kv_data_to_file, writer.write_tensors_to_file):
        write()
    writer.close()


if __name__ == "__main__":
    convert(Path(sys.argv[1]), Path(sys.argv[2]))
