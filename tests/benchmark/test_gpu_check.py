"""The GPU's check, on the CPU: it must not be the thing that fails when a GPU is at hand."""

import json
import sys

import pytest
import torch

from benchmark import gpu_check, gpu_timing
from benchmark.shapes import SHAPES


@pytest.mark.parametrize("name", SHAPES)
def test_the_shapes_are_the_published_ones(shared, name):
    published = {"head_dim": 128} | json.loads((shared / f"models/configs/{name}.json").read_text())
    assert SHAPES[name].items() <= published.items()


def test_llamas_weights_are_counted_right():
    layers, qkv, rest, head, _ = gpu_timing._sizes("Llama-3.1-8B")
    assert layers * (qkv + rest) + 2 * head == pytest.approx(8.03e9, rel=1e-3)


def test_the_random_load_is_as_long_as_gsm8k(shared, smollm):
    real = gpu_timing.gsm8k_prompts(shared / "gsm8k/test.jsonl", smollm)
    made = gpu_timing.gsm8k_prompts(None, None)
    assert len(made) == len(real) and sum(map(len, made)) == pytest.approx(sum(map(len, real)), rel=1e-3)


def run_check(monkeypatch, tmp_path, *arguments):
    monkeypatch.setattr(sys, "argv", ["gpu_check", "--output", str(tmp_path / "report.json"), *arguments])
    with pytest.raises(SystemExit) as ended:
        gpu_check.main()
    return ended.value.code, json.loads((tmp_path / "report.json").read_text())


def test_correctness_goes_on_past_a_failure_a_crash_and_a_hang(monkeypatch, tmp_path):
    (folder := tmp_path / "tests/ops/cuda").mkdir(parents=True)
    (folder / "test_it.py").write_text(
        "import os, time, pytest\n"
        "def test_crash(): os._exit(3)\n"
        "@pytest.mark.parametrize('n', ['a b', 'c'])\n"
        "def test_half(n): assert n == 'c'\n"
        "def test_good(): pass\n"
        "def test_hang(): time.sleep(600)\n"
    )
    monkeypatch.setattr(gpu_check, "ROOT", tmp_path)
    monkeypatch.setattr(gpu_check, "PART_SECONDS", 12)
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    code, report = run_check(monkeypatch, tmp_path, "--parts", "correctness")
    found = {name.rpartition("_")[2]: result for name, result in report["correctness"].items()}
    assert code.startswith("3 failed") and found["good"]["ok"] and "time was up" in found["hang"]["log"]
    assert (found["half"]["passed"], found["half"]["failed"]) == (1, ["test_half[a b]"])


def test_every_timing_runs_and_is_set_against_its_limit(monkeypatch, tmp_path):
    small = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "vocab_size": 1000}
    for name, shape in SHAPES.items():
        heads = {"num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 32}
        monkeypatch.setitem(SHAPES, name, shape | small | heads)

    def on_the_cpu(deadline, _, module, name, arguments):
        arguments = json.loads(arguments) or ["cpu", 64]
        if name != "limits":
            arguments[1]["device"] = "cpu"
        return "\n".join(map(json.dumps, getattr(gpu_timing, name)(*arguments))), {"ok": True}

    monkeypatch.setattr(gpu_check, "_python", on_the_cpu)
    monkeypatch.setattr(gpu_check, "_backends", lambda: [{"attention_backend": "triton"}])
    monkeypatch.setattr(gpu_timing, "GSM8K_COUNT", 9)
    for name, value in {"is_available": True, "get_device_name": "none", "synchronize": None}.items():
        monkeypatch.setattr(torch.cuda, name, lambda value=value: value)
    monkeypatch.setattr(
        torch.profiler.profiler, "supported_activities", lambda: {torch.profiler.ProfilerActivity.CPU}
    )
    code, report = run_check(monkeypatch, tmp_path, "--parts", "speed", "cache")
    results = [result for part in ("speed", "cache") for result in report[part].values()]
    assert code == 0 and [result["target"] for result in results if "met" in result] == [0.80, 0.65, 4.83]
    assert all(result["tokens_a_second"] > 0 and "profile" in result for result in results[1:])
