"""Our models beside transformers'."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch.testing import assert_close
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from radixserve import LLM, SamplingParams
from radixserve.engine.pools import Pools
from radixserve.models.config import load_config
from radixserve.models.decoder import Decoder
from radixserve.models.layers import Parts, Shard
from radixserve.models.rope import rope_frequencies
from radixserve.models.weights import Safetensors
from radixserve.ops.batch import Batch, SlotTable
from radixserve.ops.cpu import _core
from radixserve.ops.select import select_ops
from tests.checkpoints import FAMILIES, VOCAB

TOKENS = np.random.default_rng(0).integers(VOCAB, size=150, dtype=np.int32)


def their_logits(folder, tokens):
    with torch.no_grad():
        model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        return model(torch.tensor([list(tokens)]).long()).logits[0]


def our_logits(folder, ops, shard):
    """In chunks, the last ones of one token."""
    parts = Parts(ops, shard)
    model, weights = Decoder(parts, load_config(folder)), Safetensors([folder / "model.safetensors"])
    for layer in parts.loadable:
        layer.load(weights)
    Pools(parts, {"full": len(TOKENS)})
    forward, zero, logits = ops.compile(model.forward, 100, 1), np.zeros(1, np.int32), []
    table = SlotTable(np.arange(len(TOKENS), dtype=np.int32), zero, zero)
    for positions in np.split(table.slots, [100, 147, 148, 149]):
        batch = Batch(TOKENS[positions], positions, 0 * positions, positions - positions[0], {"full": table})
        logits.append(model.logits(forward(batch)))
    return torch.cat(logits)


@pytest.mark.parametrize("kernels", ["reference", *_core.instruction_sets()])
@pytest.mark.parametrize(("dtype", "worst", "mean"), [("float32", 2e-4, 1e-5), ("bfloat16", 0.4, 0.03)])
@pytest.mark.parametrize("family", FAMILIES)
def test_logits_match_transformers(tiny, family, dtype, worst, mean, kernels):
    ours = our_logits(tiny(family), select_ops("cpu", dtype, kernels, 2), Shard())
    error = (ours - their_logits(tiny(family), TOKENS)).abs()
    assert error.max() < worst and error.mean() < mean


@pytest.mark.parametrize("family", FAMILIES)
def test_two_shards_give_the_whole_models_logits(tiny, family):
    folder, barrier, partial = tiny(family), threading.Barrier(2, timeout=60), {}

    def run(rank):
        def all_reduce(x):
            partial[rank] = x.clone()
            barrier.wait()
            x += partial[1 - rank]
            barrier.wait()

        return our_logits(folder, select_ops("cpu", "float32", "auto", 1), Shard(rank, 2, all_reduce))

    expected = their_logits(folder, TOKENS)
    with ThreadPoolExecutor(2) as pool:
        for logits in pool.map(run, range(2)):
            assert_close(logits, expected, atol=2e-4, rtol=0)


@pytest.mark.parametrize(("dtype", "worst", "mean"), [("float32", 1e-3, 1e-4), ("bfloat16", 0.5, 0.04)])
def test_smollm_matches_transformers(smollm, dtype, worst, mean):
    prompt = "The tawny owl hunts at night, 森の中で. " * 4 + "def area(r):\n    return 3.14 * r ** 2\n"
    params = SamplingParams(temperature=0, max_tokens=12, echo=True, logprobs=5)
    (answer,) = LLM(smollm, dtype=dtype, chunked_prefill_size=50).generate(prompt, params)
    theirs = their_logits(smollm, [entry.token_id for entry in answer.logprobs]).log_softmax(1)
    errors = [
        abs(token.logprob - theirs[position, token.token_id].item())
        for position, entry in enumerate(answer.logprobs[1:])
        for token in (entry, *entry.top)
    ]
    assert max(errors) < worst and np.mean(errors) < mean


@pytest.mark.parametrize(
    ("name", "billions"),
    [
        ("Llama-3.1-8B", 8.03),
        ("Llama-3.1-70B-Instruct", 70.55),
        ("Llama-3.2-1B-Instruct", 1.24),
        ("Qwen2.5-0.5B", 0.49),
        ("Qwen3-0.6B", 0.60),
        ("Qwen3-32B", 32.76),
    ],
)
def test_published_configs_build_with_their_size_and_rope(shared, tmp_path, name, billions):
    (tmp_path / "config.json").write_bytes((shared / f"models/configs/{name}.json").read_bytes())
    config, parts = load_config(tmp_path), Parts(select_ops("cpu", "float32", "auto", 1))
    Decoder(parts, config)
    assert sum(layer.size for layer in parts.loadable) / 4e9 == pytest.approx(billions, abs=0.005)
    theirs = LlamaRotaryEmbedding(AutoConfig.from_pretrained(tmp_path)).inv_freq
    assert_close(rope_frequencies(config.rope, config.head_dim), theirs, atol=0, rtol=1e-6)
