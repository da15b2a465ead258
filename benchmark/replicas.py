"""Compares the cache hit rate of two replicas with one server of twice the size, and with round-robin.

python -m benchmark.replicas [--model MODEL] [--pool 8192]
"""

import argparse
import json
import random
import urllib.request
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path

from benchmark import servers
from radixserve.models.files import fetch_metadata, fetch_weights

WORDS = ["the", "a", "of", "and", "to", "in", "is", "it", "on", "for"]
WORDS += ["sun", "sea", "red", "old", "cat", "day"]

Messages = list[dict[str, str]]


@dataclass(frozen=True)
class Load:
    """Conversations that share one system prompt. Each request continues a random live conversation."""

    conversations: int = 72
    live: int = 24  # conversations in progress at a time
    turns: int = 6
    system_words: int = 100
    question_words: int = 80
    answer_tokens: int = 8
    at_once: int = 6  # requests in flight


def measure(urls: Sequence[str], load: Load, key: str = "") -> tuple[float, list[int]]:
    """Send the load to `urls` round-robin. Returns the hit rate, and each server's or replica's requests."""
    draw = random.Random(0)
    usages: list[tuple[str, int, int]] = []

    def random_message(role: str, words: int) -> dict[str, str]:
        return {"role": role, "content": " ".join(draw.choices(WORDS, k=words))}

    def take_turn(url: str, earlier: Future[Messages], question: dict[str, str]) -> Messages:
        messages = [*earlier.result(), question]
        body = {"messages": messages, "max_tokens": load.answer_tokens, "temperature": 0}
        headers = {"Content-Type": "application/json", "Authorization": f"Bearer {key}"}
        request = urllib.request.Request(f"{url}/v1/chat/completions", json.dumps(body).encode(), headers)
        with urllib.request.urlopen(request, timeout=600) as response:
            reply, server = json.load(response), response.headers.get("x-radixserve-replica", url)
        usage = reply["usage"]
        usages.append((server, usage["prompt_tokens_details"]["cached_tokens"], usage["prompt_tokens"]))
        return [*messages, {"role": "assistant", "content": reply["choices"][0]["message"]["content"] or ""}]

    opening = Future[Messages]()
    opening.set_result([random_message("system", load.system_words)])
    latest, left = [opening] * load.conversations, dict.fromkeys(range(load.conversations), load.turns)
    with ThreadPoolExecutor(load.at_once) as pool:
        for number in range(load.conversations * load.turns):
            chosen, question = (
                draw.choice(list(left)[: load.live]),
                random_message("user", load.question_words),
            )
            latest[chosen] = pool.submit(take_turn, urls[number % len(urls)], latest[chosen], question)
            left[chosen] -= 1
            if not left[chosen]:
                del left[chosen]
    for conversation in latest:
        conversation.result()
    answered_by, cached, asked = zip(*usages, strict=True)
    return sum(cached) / sum(asked), sorted(Counter(answered_by).values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub id or a folder")
    parser.add_argument("--pool", type=int, default=8192, help="tokens, of each replica")
    arguments = parser.parse_args()
    pool, load = arguments.pool, Load()
    model = fetch_weights(arguments.model, fetch_metadata(arguments.model))[0].parent

    def running(*flags: object) -> AbstractContextManager[str]:
        return servers.running("radixserve", model, Path(), *map(str, flags))

    results = {}
    with running("--max-total-tokens", 2 * pool) as url:
        results["one server, both pools"] = measure([url], load)
    with running("--max-total-tokens", pool, "--dp-size", 2) as url:
        results["two replicas"] = measure([url], load)
    half = "--max-total-tokens", pool, "--threads", 1
    with running(*half) as first, running(*half) as second:
        results["two servers, round-robin"] = measure([first, second], load)
    best = results["one server, both pools"][0]
    print("| set-up | hit rate | of one server's | requests |\n|-|-:|-:|-:|")
    for name, (rate, requests) in results.items():
        print(f"| {name} | {rate:.1%} | {rate / best:.1%} | {' and '.join(map(str, requests))} |")


if __name__ == "__main__":
    main()
