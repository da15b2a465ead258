"""Our models beside transformers'."""

import weakref

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from benchmark.dataset import load_problems, shots
from benchmark.perplexity import perplexity
from radixserve import LLM, SamplingParams
from radixserve.errors import LoadError
from radixserve.ops.cpu import _core
from radixserve.ops.formats import INT8
from radixserve.ops.select import select_ops
from tests.checkpoints import (
    FAMILIES,
    FULL,
    LINEAR,
    SLIDING,
    THREE_POOLS_WINDOW,
    VOCAB,
    layers,
    random_model,
    save,
    save_three_pools,
    three_pools_model,
)
from tests.models.logits import TOKENS, load, logits_of, our_logits, shards_logits, their_logits

MOE_FAMILIES = ["gpt-oss", "qwen3-next", "qwen3.5-moe", "qwen3-moe", "llama4"]


@pytest.mark.parametrize("kernels", ["reference", *(k for k in _core.instruction_sets() if "vnni" not in k)])
@pytest.mark.parametrize(("dtype", "worst", "mean"), [("float32", 2e-4, 1e-5), ("bfloat16", 0.4, 0.03)])
@pytest.mark.parametrize("family", FAMILIES)
def test_logits_match_transformers(tiny, family, dtype, worst, mean, kernels):
    error = (
        our_logits(tiny(family), select_ops("cpu", dtype, kernels, 2)) - their_logits(tiny(family))
    ).abs()
    # Rounding sends a token to another expert where two nearly tie. In bfloat16, transformers' own
    # logits stray like this at up to 3 of these tokens.
    rerouted = 4 if dtype == "bfloat16" and family in MOE_FAMILIES else 0
    assert (error.amax(1) >= worst).sum() <= rerouted and error.mean() < mean


@pytest.mark.parametrize("family", FAMILIES)
def test_int8_logits_are_near_transformers_with_smaller_weights(tiny, family):
    ops = select_ops("cpu", "bfloat16", "auto", 2)
    error = (our_logits(tiny(family), ops, format=INT8) - their_logits(tiny(family))).abs()
    assert error.median() < 0.05 * their_logits(tiny(family)).std()
    (_, plain), (_, rounded) = load(tiny(family), ops), load(tiny(family), ops, format=INT8)
    assert sum(layer.size for layer in rounded.loadable) < sum(layer.size for layer in plain.loadable)


def test_int8_costs_smollm_under_a_percent_of_perplexity(shared, smollm):
    texts = [shots([problem]) for problem in load_problems(shared / "gsm8k/test.jsonl")[:16]]
    plain, rounded = (perplexity(smollm, texts, each) for each in ("auto", "int8"))
    assert 4 < plain < 8 and 0 < abs(rounded / plain - 1) < 0.01


def test_int8_is_refused_without_the_native_kernels(tiny):
    with pytest.raises(LoadError, match="--quantization int8 needs the CPU's native kernels"):
        LLM(tiny(), quantization="int8", kernels="reference")


@pytest.mark.parametrize("family", FAMILIES)
def test_two_shards_give_the_whole_models_logits(tiny, family):
    for logits in shards_logits(tiny(family)):
        assert_close(logits, their_logits(tiny(family)), atol=2e-4, rtol=0)


@pytest.mark.parametrize("family", ["llama4", "gpt-oss", "qwen3-next", "qwen3.5"])
def test_more_shards_than_key_heads_each_copy_the_one_they_read(tmp_path, family):
    changes = {"linear_num_value_heads": 8} if "qwen" in family else {}
    model = random_model(family, num_attention_heads=8, **changes)
    for logits in shards_logits(save(model, tmp_path), 4):
        assert_close(logits, logits_of(model), atol=2e-4, rtol=0)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_step_holds_no_more_than_its_activations_and_makes_each_rotary_table_once(tiny, family):
    ops, made, alive, widths = select_ops("cpu", "float32", "reference", 1), [], [], []

    def watch(operation):
        def watched(*args, **options):
            result = operation(*args, **options)
            made.append(operation.__name__)
            alive.append(weakref.ref(result))
            widths.append(sum(x().shape[1] for x in alive if x() is not None and x().shape[1] != VOCAB))
            return result

        return watched

    for name in ("embed", "rotary", "linear", "attention", "delta_net", "experts", "add_normed"):
        setattr(ops, name, watch(getattr(ops, name)))
    our_logits(tiny(family), ops)
    assert max(widths) <= load(tiny(family), ops)[0].activations < 4 * max(widths)
    assert made.count("rotary") == made.count("embed") * (1 + (family == "gemma3"))


def yarn(**settings):
    usual = {"rope_type": "yarn", "rope_theta": 2e3, "factor": 4.0, "original_max_position_embeddings": 256}
    return {"rope_parameters": usual | settings}


WINDOW = {"use_sliding_window": True, "sliding_window": 17}
VARIANTS = {
    "upper layers slide": ("qwen2", {**WINDOW, "max_window_layers": 1}),
    "lower layers slide": ("qwen3", {**WINDOW, **layers(SLIDING, FULL), **yarn()}),
    "all layers slide": ("qwen3-moe", WINDOW),
    "every other layer sparse": ("qwen3-moe", {"mlp_only_layers": [], "decoder_sparse_step": 2}),
    "renormalised": ("qwen3-moe", {"norm_topk_prob": True, **yarn(mscale=2.0, mscale_all_dim=0.5)}),
    "yarn's own factor": ("llama3", yarn(attention_factor=0.8, beta_fast=8.0, beta_slow=2.0)),
    "delta net last": (
        "qwen3-next",
        {**layers(FULL, LINEAR), "mlp_only_layers": [0], "norm_topk_prob": False},
    ),
    "yarn on part of a head": ("qwen3-next", {"attention_bias": True, **yarn(partial_rotary_factor=0.5)}),
    "short convolution": ("qwen3.5", {"linear_conv_kernel_dim": 2, "linear_num_value_heads": 2}),
    "no head norms": ("llama4", {"use_qk_norm": False, "attn_temperature_tuning": False, **yarn()}),
    "two chosen": ("llama4", {"num_experts_per_tok": 2, "attention_bias": True, **yarn()}),
    "one key head": ("gemma3", {"num_key_value_heads": 1, "tie_word_embeddings": False}),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_familys_other_settings_match_transformers(tmp_path, variant):
    family, changes = VARIANTS[variant]
    model = random_model(family, **changes)
    ours = our_logits(save(model, tmp_path), select_ops("cpu", "float32", "auto", 1))
    assert_close(ours, logits_of(model), atol=2e-4, rtol=0)


def test_full_window_and_recurrent_layers_run_together(tmp_path):
    # transformers has no window in this family, so its last layer is given the mask of one.
    model, back = three_pools_model(), torch.arange(len(TOKENS))[:, None] - torch.arange(len(TOKENS))
    mask = torch.where((back >= 0) & (back < THREE_POOLS_WINDOW), 0, -torch.inf)[None, None]
    model.model.layers[-1].self_attn.register_forward_pre_hook(
        lambda _, args, options: (args, options | {"attention_mask": mask}), with_kwargs=True
    )
    ours = our_logits(save_three_pools(tmp_path), select_ops("cpu", "float32", "auto", 1))
    assert_close(ours, logits_of(model), atol=2e-4, rtol=0)


@pytest.mark.parametrize(("dtype", "worst", "mean"), [("float32", 1e-3, 1e-4), ("bfloat16", 0.5, 0.04)])
def test_smollm_matches_transformers(smollm, dtype, worst, mean):
    prompt = "The tawny owl hunts at night, 森の中で. " * 4 + "def area(r):\n    return 3.14 * r ** 2\n"
    params = SamplingParams(temperature=0, max_tokens=12, echo=True, logprobs=5)
    (answer,) = LLM(smollm, dtype=dtype, chunked_prefill_size=50).generate(prompt, params)
    theirs = their_logits(smollm, tuple(entry.token_id for entry in answer.logprobs)).log_softmax(1)
    errors = [
        abs(token.logprob - theirs[position, token.token_id].item())
        for position, entry in enumerate(answer.logprobs[1:])
        for token in (entry, *entry.top)
    ]
    assert max(errors) < worst and np.mean(errors) < mean
