"""The five standard workloads. Every server decodes greedily, and writes the same number of tokens."""

import random
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple

from benchmark.client import complete
from benchmark.dataset import Problem, shots


@dataclass(frozen=True)
class Workload:
    conversations: list[list[str]]  # all at once; each turn's text follows the last turn's answer
    tokens: int  # written in each turn


def _cold(text: str) -> str:
    """Behind a first line that no cache has seen."""
    return f"{random.randint(100_000, 999_999)}\n{text}"


def fewshot(problems: list[Problem]) -> Workload:
    prefix = _cold(shots(problems[:8]))
    return Workload([[prefix + problem.asked] for problem in problems[8:72]], 64)


def agents(problems: list[Problem]) -> Workload:
    systems = [_cold(shots(problems[first : first + 4])) for first in (100, 110)]
    conversations = []
    for agent, first in enumerate(range(200, 248, 6)):
        opening, *later = ("\n\n" + problem.asked for problem in problems[first : first + 6])
        conversations.append([systems[agent % 2] + opening, *later])
    return Workload(conversations, 32)


def batch(problems: list[Problem]) -> Workload:
    return Workload([[_cold(problem.asked)] for problem in problems[300:332]], 128)


def prefill(problems: list[Problem]) -> Workload:
    return Workload([[_cold(shots(problems[first : first + 8]))] for first in range(400, 432, 8)], 1)


def single(problems: list[Problem]) -> Workload:
    return Workload([[_cold(problems[500].asked)]], 256)


WORKLOADS: dict[str, Callable[[list[Problem]], Workload]] = {
    make.__name__: make for make in (fewshot, agents, batch, prefill, single)
}


class Run(NamedTuple):
    seconds: float
    computed: int  # prompt tokens


def run_workload(url: str, workload: Workload) -> Run:
    def converse(turns: list[str]) -> int:
        history, computed = "", 0
        for turn in turns:
            reply = complete(url, history + turn, max_tokens=workload.tokens, ignore_eos=True)
            if (written := reply["usage"]["completion_tokens"]) != workload.tokens:
                raise SystemExit(f"The server wrote {written} tokens, not {workload.tokens}.")
            history += turn + reply["choices"][0]["text"]
            usage = reply["usage"]
            computed += usage["prompt_tokens"] - (usage.get("prompt_tokens_details") or {}).get(
                "cached_tokens", 0
            )
        return computed

    started = time.perf_counter()
    with ThreadPoolExecutor(len(workload.conversations)) as pool:
        computed = sum(pool.map(converse, workload.conversations))
    return Run(time.perf_counter() - started, computed)
