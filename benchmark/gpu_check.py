"""Checks the CUDA path and times it, with no network. Each part ends within ten minutes.

Every check is a process of its own, since one bad kernel breaks all later CUDA calls in its process.
"""

import argparse
import json
import os
import re
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

ROOT = Path(__file__).parents[1]
PART_SECONDS = 570
LOG_CHARACTERS = 6000
TARGETS = {"single": 0.80, "prefill": 0.65, "gsm8k": 4.83}  # for an H100

Result = dict[str, Any]
Results = Iterator[tuple[str, Result]]


def _python(deadline: float, *arguments: str) -> tuple[str, Result]:
    """What it printed, and whether it succeeded."""
    started, command = time.monotonic(), [sys.executable, "-u", *arguments]
    if started > deadline:
        return "", {"ok": False, "log": "The part's time was up before this started."}
    env = os.environ | {"HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "2"}
    with subprocess.Popen(
        command,
        cwd=ROOT,
        env=env,
        text=True,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        process_group=0,
    ) as process:
        try:
            output = process.communicate(timeout=deadline - started)[0]
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            output = process.communicate()[0] + "\nThe part's time was up."
    result = {"ok": not process.returncode, "seconds": round(time.monotonic() - started, 1)}
    return output, result | ({"log": output[-LOG_CHARACTERS:]} if process.returncode else {})


def _timing(deadline: float, name: str, *arguments: Any) -> Result:
    output, result = _python(deadline, "-m", "benchmark.gpu_timing", name, json.dumps(arguments))
    for line in re.findall(r'^\{".*\}$', output, re.MULTILINE):
        result |= json.loads(line)
    return result


def _ratio(result: Result, base: Result, figure: str, target: float | None) -> Result:
    if figure not in result or figure not in base:
        return result
    ratio = result[figure] / base[figure]
    return result | {"ratio": ratio} | ({"target": target, "met": ratio >= target} if target else {})


def _version(package: str) -> str | None:
    return next((found.version for found in metadata.distributions(name=package)), None)


def _backends() -> list[dict[str, Any]]:
    names = ["flashinfer", "triton"] if _version("flashinfer-python") else ["triton"]
    return [{"device": "cuda", "attention_backend": name} for name in names]


def correctness(args: argparse.Namespace, deadline: float) -> Results:
    """The tests of ops/cuda: each kernel against the reference, and each family against transformers."""
    pytest = ["-m", "pytest", "-p", "no:cacheprovider", "-k", args.k]
    listing, result = _python(deadline, *pytest, "--collect-only", "-q", "tests/ops/cuda")
    yield "collection", result

    def check(test: str) -> tuple[str, Result]:
        output, result = _python(deadline, *pytest, "-v", "--tb=short", "--show-capture=no", test)
        cases = re.findall(r"^tests/.*?::(.*) (PASSED|FAILED|ERROR|SKIPPED)", output, re.MULTILINE)
        counts = {
            kind: sum(outcome == kind.upper() for _, outcome in cases) for kind in ("passed", "skipped")
        }
        return test, result | counts | {
            "failed": [case for case, outcome in cases if outcome in ("FAILED", "ERROR")]
        }

    tests = dict.fromkeys(re.findall(r"^tests/\S+?::\w+", listing, re.MULTILINE))
    with ThreadPoolExecutor(max(len(os.sched_getaffinity(0)) // 2, 2)) as pool:
        for future in as_completed([pool.submit(check, test) for test in tests]):
            yield future.result()


def speed(args: argparse.Namespace, deadline: float) -> Results:
    """One user's decoding and prefill, as shares of the memory bandwidth and the matrix peak."""
    yield "limits", (limits := _timing(deadline, "limits"))
    for model in ("Llama-3.1-8B", "Qwen3-0.6B"):
        for options in _backends():
            for name, figure in (("single", "bytes_a_second"), ("prefill", "flops")):
                target = TARGETS[name] if model == "Llama-3.1-8B" else None
                result = _ratio(_timing(deadline, name, model, options), limits, figure, target)
                yield f"{name}, {model}, {options['attention_backend']}", result


def cache(args: argparse.Namespace, deadline: float) -> Results:
    """GSM8K's 8-shot load on Qwen3-32B's shape, over the same without the cache on its first 128."""
    files = [path and str(path.resolve()) for path in (args.data_path, args.tokenizer)]
    tokens = "true" if args.data_path else "random"
    for options in _backends():
        name = f"gsm8k, Qwen3-32B, {options['attention_backend']}, {tokens} tokens"
        base = _timing(deadline, "gsm8k", "Qwen3-32B", options | {"disable_radix_cache": True}, 128, files)
        yield f"{name}, no cache", base
        result = _timing(deadline, "gsm8k", "Qwen3-32B", options, 1319, files)
        yield name, _ratio(result, base, "tokens_a_second", TARGETS["gsm8k"])


PARTS: dict[str, Callable[[argparse.Namespace, float], Results]] = {
    part.__name__: part for part in (correctness, speed, cache)
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--output", type=Path, default=Path("gpu_check.json"))
    parser.add_argument("-k", default="", help="only the correctness checks that match, as in pytest")
    parser.add_argument("--data-path", type=Path, help="GSM8K's test.jsonl (default: random tokens)")
    parser.add_argument("--tokenizer", type=Path, help="a model's folder, to go with --data-path")
    args = parser.parse_args()
    if bool(args.data_path) != bool(args.tokenizer):
        parser.error("--data-path and --tokenizer go together")

    gpu = torch.cuda.get_device_name() if torch.cuda.is_available() else None
    versions = {name: _version(name) for name in ("torch", "triton", "flashinfer-python", "transformers")}
    report: dict[str, Any] = {"gpu": gpu, "versions": versions}
    print(gpu or "No GPU: kernels run in Triton's interpreter, and nothing is timed.", versions, flush=True)
    failures = 0
    for part in args.parts:
        if not gpu and part != "correctness":
            print(f"{part}: needs a GPU")
            failures += 1
            continue
        report[part] = {}
        for name, result in PARTS[part](args, time.monotonic() + PART_SECONDS):
            report[part][name] = result
            args.output.write_text(json.dumps(report, indent=1))
            failures += not result["ok"]
            brief = {key: value for key, value in result.items() if key not in ("ok", "log", "profile")}
            print("ok    " if result["ok"] else "FAILED", name, json.dumps(brief), flush=True)
    sys.exit(f"{failures} failed or could not run. See {args.output}." if failures else 0)


if __name__ == "__main__":
    main()
