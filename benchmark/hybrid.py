"""What the cache gains on a window model and a recurrent one, beside a full-attention model.

Each has its family's layers at a size for two cores, and dummy weights.
"""

import argparse
import json
import tempfile
from pathlib import Path

from benchmark import deep_prompts
from benchmark.client import complete
from benchmark.dataset import add_data_path, load_problems
from benchmark.servers import running
from benchmark.shapes import write_shape
from benchmark.workloads import WORKLOADS, Run, run_workload
from radixserve.models.files import fetch_metadata

_COMMON = {
    "hidden_size": 512,
    "num_hidden_layers": 12,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "max_position_embeddings": 32_768,
}
MODELS = {
    "full": {"architectures": ["Qwen3ForCausalLM"], "model_type": "qwen3", "intermediate_size": 2048},
    "gpt-oss": {
        "architectures": ["GptOssForCausalLM"],
        "model_type": "gpt_oss",
        "sliding_window": 128,
        "intermediate_size": 512,
        "num_local_experts": 32,
        "num_experts_per_tok": 4,
        "quantization_config": {
            "quant_method": "mxfp4",
            "modules_to_not_convert": [
                "model.layers.*.self_attn",
                "model.layers.*.mlp.router",
                "model.embed_tokens",
                "lm_head",
            ],
        },
    },
    "qwen3-next": {
        "architectures": ["Qwen3NextForCausalLM"],
        "model_type": "qwen3_next",
        "num_attention_heads": 4,
        "num_key_value_heads": 1,
        "head_dim": 256,
        "linear_num_key_heads": 4,
        "linear_num_value_heads": 8,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "num_experts": 64,
        "num_experts_per_tok": 10,
        "moe_intermediate_size": 128,
        "shared_expert_intermediate_size": 128,
    },
}


TINY = {"hidden_size": 64, "num_hidden_layers": 4}


def write_model(name: str, tokenizer: Path, folder: Path, **changes: int) -> None:
    theirs = json.loads((tokenizer / "config.json").read_bytes())
    tokens = {key: theirs.get(key) for key in ("vocab_size", "bos_token_id", "eos_token_id", "pad_token_id")}
    write_shape(_COMMON | tokens | MODELS[name] | changes, tokenizer, folder)


def go_deep(names: list[str], tokenizer: Path) -> None:
    for name in names:
        with tempfile.TemporaryDirectory() as folder:
            write_model(name, tokenizer, Path(folder), **TINY)
            with running("radixserve", Path(folder), Path(), "--load-format", "dummy") as url:
                print(f"\n{name}\n")
                deep_prompts.run(url)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_data_path(parser)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="for its tokenizer")
    parser.add_argument("--shapes", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=["fewshot", "agents"])
    parser.add_argument("--repeat", type=int, default=2, help="the best of this many runs counts")
    parser.add_argument("--deep-prompts", action="store_true", help="run that instead, on tiny models")
    args = parser.parse_args()
    if args.deep_prompts:
        return go_deep(args.shapes, fetch_metadata(args.model))

    problems, tokenizer = load_problems(args.data_path), fetch_metadata(args.model)
    print(
        "| model | workload | cache on (s) | cache off (s) | gain | prompt tokens computed | times full's |"
    )
    print("|-|-|-|-|-|-|-|")
    full: dict[str, int] = {}
    for name in args.shapes:
        runs: dict[tuple[str, str], Run] = {}
        with tempfile.TemporaryDirectory() as folder:
            write_model(name, tokenizer, Path(folder))
            for server in ("radixserve", "no-cache"):
                with running(server, Path(folder), Path(), "--load-format", "dummy") as url:
                    complete(url, "Warm up.", max_tokens=8)
                    for load in args.workloads:
                        runs[server, load] = min(
                            run_workload(url, WORKLOADS[load](problems)) for _ in range(args.repeat)
                        )
        for load in args.workloads:
            on, off = runs["radixserve", load], runs["no-cache", load]
            if name == "full":
                full[load] = on.computed
            ratio = f"{on.computed / full[load]:.3f}" if load in full else ""
            print(
                f"| {name} | {load} | {on.seconds:.2f} | {off.seconds:.2f} | {off.seconds / on.seconds:.2f} "
                f"| {on.computed:,} | {ratio} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
