import importlib.util
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from benchmark import hybrid
from benchmark.dataset import load_problems
from benchmark.gsm8k import last_number
from benchmark.serving import table
from benchmark.workloads import WORKLOADS
from radixserve import LLM, SamplingParams
from tests.servers import serving


@pytest.mark.parametrize(
    ("text", "number"),
    [
        ("9 * 2 = 18\n#### 1,250", 1250),
        ("It is -3.", -3),
        ("$2.50 each", 2.5),
        ("16-3", 3),
        ("1,2", 2),
        ("none", None),
    ],
)
def test_the_answer_is_the_last_number(text, number):
    assert last_number(text) == number


def test_ratios_are_to_the_faster_peer():
    seconds = {
        "radixserve": {"single": 2},
        "no-cache": {"single": 3},
        "vllm": {"single": 8},
        "openvino": {"single": 5},
    }
    assert table(seconds).splitlines()[-1] == "| single | 2.00 | 3.00 | 8.00 | 5.00 | 2.50 | 1.50 |"


@pytest.mark.parametrize("name", WORKLOADS)
def test_the_workloads_are_the_standard_ones(shared, name, monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    spec = importlib.util.spec_from_file_location("standard", shared / "peers/workloads.py")
    spec.loader.exec_module(standard := importlib.util.module_from_spec(spec))
    ours = WORKLOADS[name](load_problems(shared / "gsm8k/test.jsonl"))

    def seedless(conversations):
        return [
            ([re.sub(r"^\d{6}\n", "", turn) for turn in turns], tokens) for turns, tokens in conversations
        ]

    assert seedless((turns, ours.tokens) for turns in ours.conversations) == seedless(
        standard.WORKLOADS[name]()
    )


@pytest.mark.parametrize(("shape", "pool"), [("gpt-oss", "window"), ("qwen3-next", "recurrent")])
def test_the_hybrid_shapes_run_on_their_own_caches(tiny, tmp_path, shape, pool):
    hybrid.write_model(shape, tiny(), tmp_path)
    llm = LLM(tmp_path, load_format="dummy")
    (answer,) = llm.generate("Owls", SamplingParams(max_tokens=3, logprobs=0, ignore_eos=True))
    assert all(-20 < entry.logprob < 0 for entry in answer.logprobs)
    assert f"{pool} pool" in llm._scheduler.cache.available_and_evictable_str()


def test_the_benchmarks_run(scripted, tmp_path):
    def run(name, *arguments):
        words = [sys.executable, "-m", f"benchmark.{name}", *map(str, arguments)]
        return subprocess.check_output(words, cwd=Path(__file__).parents[2], text=True)

    data = tmp_path / "test.jsonl"
    data.write_text((json.dumps({"question": "1 + 1?", "answer": "#### 2"}) + "\n") * 501)
    with serving("serve", scripted) as server:
        report = run("gsm8k", "--port", server.port, "--data-path", data, "--num-questions", 3)
        assert report.startswith("Accuracy: 0.000\nInvalid: 1.000\nLatency: ")
        assert "| 0-19 |" in run("deep_prompts", "--port", server.port, "--num-requests", 20)
    options = ["--model", scripted, "--servers", "radixserve", "--workloads", "agents", "--repeat", 1]
    assert "| agents |" in run("serving", "--data-path", data, *options)
    report = run("host", "--data-path", data, "--model", scripted, "--num-questions", 9, "--repeat", 1)
    assert [line.split(",")[0] for line in report.splitlines()] == ["Scheduler"] * 4 + ["HTTP"] * 2
