"""What the disk tier gains after a restart and beyond the pool, and what it costs with nothing to reuse."""

import argparse
import os
import random
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from benchmark.client import complete
from benchmark.dataset import Problem, add_data_path, load_problems
from benchmark.peers import checkpoint
from benchmark.servers import running
from benchmark.workloads import WORKLOADS, run_workload

ROUNDS, AT_ONCE, QUESTION_TOKENS, ANSWER_TOKENS = 4, 3, 20, 16
POOL_PREFIXES, POOLS = 4, 4  # prefixes that the pool holds, and how many times that there are


def _tokens(count: int) -> list[int]:
    return random.choices(range(100, 250), k=count)


def _row(what: str, without: float, beside: float) -> None:
    print(f"| {what} | {without:.3f} | {beside:.3f} | {without / beside:.2f} |", flush=True)


def _leave_page_cache(folder: Path) -> None:
    os.sync()
    for file in folder.glob("v*/*/*"):
        with file.open() as opened:
            os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def restart(model: Path, folder: Path, length: int) -> None:
    prompt = _tokens(length)

    def first_token() -> tuple[float, Any]:
        with running("radixserve", model, Path(), "--cache-dir", str(folder)) as url:
            complete(url, "Warm up.", max_tokens=8)
            began = time.perf_counter()
            first = complete(url, prompt, max_tokens=1, logprobs=5)
            seconds = time.perf_counter() - began
            return seconds, (first["choices"], complete(url, prompt, max_tokens=32, logprobs=5)["choices"])

    cold, warm = first_token(), first_token()
    _leave_page_cache(folder)
    for what, (seconds, answer) in {
        "a restart": warm,
        "the same, past the page cache": first_token(),
    }.items():
        if answer != cold[1]:
            raise SystemExit(f"The answer changed after {what}.")
        _row(f"First token of {length:,} after {what}", cold[0], seconds)


def beyond_the_pool(model: Path, folder: Path, length: int) -> None:
    """The first round is cold, and counts."""
    prefixes = [_tokens(length) for _ in range(POOLS * POOL_PREFIXES)]
    rounds = (random.sample(prefixes, len(prefixes)) for _ in range(ROUNDS))
    prompts = [prefix + _tokens(QUESTION_TOKENS) for shuffled in rounds for prefix in shuffled]

    def serve(*flags: str) -> tuple[float, list[Any]]:
        size = "--max-total-tokens", str(POOL_PREFIXES * length)
        with running("radixserve", model, Path(), *size, *flags) as url, ThreadPoolExecutor(AT_ONCE) as pool:
            began, fields = time.perf_counter(), {"max_tokens": ANSWER_TOKENS, "ignore_eos": True}
            answers = list(pool.map(lambda prompt: complete(url, prompt, **fields)["choices"], prompts))
            return time.perf_counter() - began, answers

    without, beside = serve(), serve("--cache-dir", str(folder))
    if without[1] != beside[1]:
        raise SystemExit("The tier changed an answer.")
    _row(f"Prefixes of {POOLS} times the pool", without[0], beside[0])


def nothing_to_reuse(model: Path, folder: Path, problems: list[Problem], repeat: int) -> None:
    """The servers take turns, so that both meet the same noise."""
    with (
        running("radixserve", model, Path()) as without,
        running("radixserve", model, Path(), "--cache-dir", str(folder)) as beside,
    ):
        for name in ("batch", "prefill"):
            runs = [
                [run_workload(url, WORKLOADS[name](problems)).seconds for url in (without, beside)]
                for _ in range(repeat)
            ]
            _row(f"Nothing to reuse: `{name}`", *map(min, zip(*runs, strict=True)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_data_path(parser)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub id or a folder")
    parser.add_argument("--folder", type=Path, help="on the disk to use; by default, the temporary one")
    parser.add_argument("--tokens", type=int, default=4000, help="in the restart's prompt, and in the pool")
    parser.add_argument("--repeat", type=int, default=7, help="with nothing to reuse, the best run counts")
    args = parser.parse_args()
    model, problems = checkpoint(args.model), load_problems(args.data_path)
    print("| load | without (s) | with `--cache-dir` (s) | gain |\n|-|-|-|-|")
    with tempfile.TemporaryDirectory(dir=args.folder) as folder:
        restart(model, Path(folder), args.tokens)
        beyond_the_pool(model, Path(folder), args.tokens // POOL_PREFIXES)
        nothing_to_reuse(model, Path(folder), problems, args.repeat)


if __name__ == "__main__":
    main()
