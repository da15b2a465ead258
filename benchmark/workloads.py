"""The five standard workloads. Every server decodes greedily, and writes the same number of tokens."""

import random
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import chain, pairwise
from typing import NamedTuple

from benchmark.client import chunks, complete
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


class Turn(NamedTuple):
    prompt: str
    answer: str
    computed: int = 0  # prompt tokens, if it was not streamed
    times: Sequence[float] = ()  # if it was: of the request, then of each chunk


class Run(NamedTuple):
    seconds: float
    tokens: int  # written in each turn
    conversations: list[list[Turn]]

    @property
    def computed(self) -> int:
        return sum(turn.computed for turn in chain(*self.conversations))

    @property
    def waits(self) -> list[float]:
        return [turn.times[1] - turn.times[0] for turn in chain(*self.conversations)]

    @property
    def gaps(self) -> list[float]:
        return [b - a for turn in chain(*self.conversations) for a, b in pairwise(turn.times[1:])]


def _ask(url: str, prompt: str, tokens: int, stream: bool) -> Turn:
    if stream:
        sent = time.perf_counter()
        times, texts = zip(*chunks(url, prompt, max_tokens=tokens, ignore_eos=True), strict=True)
        return Turn(prompt, "".join(texts), times=[sent, *times[:tokens]])
    reply = complete(url, prompt, max_tokens=tokens, ignore_eos=True)
    usage = reply["usage"]
    if usage["completion_tokens"] != tokens:
        raise SystemExit(f"The server wrote {usage['completion_tokens']} tokens, not {tokens}.")
    cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens", 0)
    return Turn(prompt, reply["choices"][0]["text"], usage.get("prompt_tokens", 0) - cached)


def run_workload(url: str, workload: Workload, stream: bool = False) -> Run:
    def converse(texts: list[str]) -> list[Turn]:
        history, turns = "", []
        for text in texts:
            turns.append(turn := _ask(url, history + text, workload.tokens, stream))
            history += text + turn.answer
        return turns

    started = time.perf_counter()
    with ThreadPoolExecutor(len(workload.conversations)) as pool:
        conversations = list(pool.map(converse, workload.conversations))
    return Run(time.perf_counter() - started, workload.tokens, conversations)
