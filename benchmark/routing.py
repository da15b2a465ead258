"""Simulates the hit rate and load balance of many replicas, with the real router and caches but no model.

python -m benchmark.routing [--replicas 8 64 512]
"""

import argparse
import heapq
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from radixserve.cache import Lease, MatchPrefixParams, RadixCache, RadixKey
from radixserve.cache.history import History
from radixserve.pools import Slots
from radixserve.server.cluster.router import Prompt, Router

POOL_TOKENS = 49_152  # the size of each replica's KV cache
OPEN = 8  # the mean number of open requests at a replica
REQUESTS = 400  # the total that each replica gets, on average
THINKING = 2  # the mean pause between turns, as a multiple of a request's mean duration
VOCAB = 50_000


@dataclass(frozen=True)
class Load:
    """Conversations that each start with one of several shared prefixes. Other lengths vary by up to 50%."""

    prefix_tokens: int
    popularity: Callable[[int], list[float]]  # each prefix's weight, given the number of replicas
    turns: int
    question_tokens: int = 120
    answer_tokens: int = 80


LOADS = {
    "conversations": Load(300, lambda _: [1] * 8, turns=8),
    "documents": Load(2000, lambda replicas: [1] * (12 * replicas), turns=1, question_tokens=40),
    "hot prefix": Load(2000, lambda replicas: [9 * replicas, *[1] * replicas], turns=4),
}


class Turn(NamedTuple):
    start: float
    end: float
    prefix: Slots
    rest: Slots  # the conversation after the prefix, including this turn's answer
    answer_tokens: int


class Result(NamedTuple):
    hit_rate: float
    requests: float  # the most requests that one replica got, divided by the mean
    computed: float  # the same ratio for the prompt tokens that were computed
    busiest: float  # the most open requests at one replica, averaged over arrivals


@dataclass
class _Request:
    replica: int
    key: RadixKey
    lease: Lease | None = None


def trace(load: Load, replicas: int, requests: int = REQUESTS, seed: int = 0) -> list[Turn]:
    """Make the turns of conversations that arrive at random. Their times do not depend on the routing."""
    random = np.random.default_rng(seed)

    def about(mean: int) -> int:
        return round(mean * random.uniform(0.5, 1.5))

    weights = np.array(load.popularity(replicas))
    prefixes = random.integers(VOCAB, size=(len(weights), load.prefix_tokens), dtype=np.int32)
    turns, began = [], 0.0
    for prefix in random.choice(len(weights), requests * replicas // load.turns, p=weights / weights.sum()):
        now = began = began + random.exponential(load.turns / (OPEN * replicas))
        sizes = [(about(load.question_tokens), about(load.answer_tokens)) for _ in range(about(load.turns))]
        tokens, length = random.integers(VOCAB, size=np.sum(sizes), dtype=np.int32), 0
        for question, answer in sizes:
            length, end = length + question + answer, now + answer / load.answer_tokens
            turns.append(Turn(now, end, prefixes[prefix], tokens[:length], answer))
            now = end + random.exponential(THINKING)
    return sorted(turns, key=lambda turn: turn.start)


def simulate(turns: list[Turn], replicas: int, pool_tokens: int, routed: bool) -> Result:
    """Play the turns against one cache for each replica, chosen by the router or else round-robin."""
    router = Router(replicas, pool_tokens)
    caches, history = [], History()
    for _ in range(replicas):
        caches.append(RadixCache(pool_tokens))
        caches[-1]._history = history  # A history only explains misses, and 512 of them would take 4 GB.
    running: list[tuple[float, int, _Request]] = []
    served, computed = np.zeros(replicas), np.zeros(replicas)
    asked = busiest = 0
    for number, turn in enumerate(turns):
        while running and running[0][0] <= turn.start:
            done = heapq.heappop(running)[2]
            caches[done.replica].publish(done, done.key)
            caches[done.replica].release(done)
            router.end(done.replica)
        tokens = np.concatenate([turn.prefix, turn.rest])
        ids = tokens[: -turn.answer_tokens]
        prompt = Prompt(ids.tobytes() if routed else b"")
        replica = router.choose(prompt) if routed else number % replicas
        router.begin(replica, prompt)
        cache, request = caches[replica], _Request(replica, RadixKey(tokens))
        cached = cache.match_prefix(MatchPrefixParams(RadixKey(ids[:-1]), request)).length
        # A real request would wait if running requests filled the pool. Here it caches nothing new.
        if cache.allocate(request, len(tokens)):
            cache.publish(request, RadixKey(ids))
        else:
            request.key = RadixKey(ids[:cached])
        heapq.heappush(running, (turn.end, number, request))
        served[replica] += 1
        computed[replica] += len(ids) - cached
        asked, busiest = asked + len(ids), busiest + router.open.max()
    spread = [counts.max() / counts.mean() for counts in (served, computed)]
    return Result(1 - computed.sum() / asked, *spread, busiest / len(turns))


def rows(sizes: list[int]) -> Iterator[str]:
    yield "| load | replicas | one cache | router | round-robin | requests | computed | most open |"
    yield "|-|-:|-:|-:|-:|-:|-:|-:|"
    for name, load in LOADS.items():
        for replicas in sizes:
            turns = trace(load, replicas)
            one = simulate(turns, 1, replicas * POOL_TOKENS, routed=False)
            ours, plain = (simulate(turns, replicas, POOL_TOKENS, routed) for routed in (True, False))
            rates = [f"{result.hit_rate:.1%}" for result in (one, ours, plain)]
            balance = [f"{a:.2f} ({b:.2f})" for a, b in zip(ours[1:3], plain[1:3], strict=True)]
            cells = [name, replicas, *rates, *balance, f"{ours.busiest:.0f} ({plain.busiest:.0f})"]
            yield f"| {' | '.join(map(str, cells))} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--replicas", type=int, nargs="+", default=[8, 64, 512])
    for row in rows(parser.parse_args().replicas):
        print(row, flush=True)


if __name__ == "__main__":
    main()
