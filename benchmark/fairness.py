"""How long a one-line chat waits beside a large load, and what it costs that load."""

import argparse
import json
import random
import tempfile
import time
import urllib.request
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from benchmark import profiled
from benchmark.client import complete
from benchmark.peers import checkpoint
from benchmark.servers import started

AGENTS, TURNS = 8, 4
CHAT_TOKENS = 16
AMBIGUOUS = "root ::= e\ne ::= e e | [a-z ]"


def chat(url: str, texts: list[str], **fields: Any) -> float:
    """Stream an answer to the end, and return the moment of its first token."""
    messages = [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(texts)]
    body = {"messages": messages, "stream": True, "ignore_eos": True, "logprobs": True, **fields}
    with urllib.request.urlopen(f"{url}/v1/chat/completions", json.dumps(body).encode()) as reply:
        return min(time.perf_counter() for line in reply if b'"logprob":' in line)


def loads(url: str, args: argparse.Namespace) -> dict[str, Callable[[], object]]:
    history = [f"{number}" for number in range(args.messages)]

    def agent(_: int) -> None:
        for _ in range(TURNS):
            chat(url, [*history, f"Go on with {random.random()}."], max_tokens=8)

    def agents() -> None:
        with ThreadPoolExecutor(AGENTS) as pool:
            list(pool.map(agent, range(AGENTS)))

    def long_prompt() -> None:
        complete(url, random.choices(range(100, 250), k=args.tokens), max_tokens=1)

    def choices() -> None:
        complete(url, "Once upon a time", n=args.choices, max_tokens=32, ignore_eos=True)

    def grammar() -> None:
        complete(url, "Once upon a time", ebnf=AMBIGUOUS, max_tokens=60, min_tokens=60, temperature=0)

    return {
        f"a prompt of {args.tokens:,} tokens": long_prompt,
        f"n={args.choices}": choices,
        "an ambiguous grammar": grammar,
        f"{AGENTS} cached agents of {args.messages} messages": agents,
    }


def timed(function: Callable[..., object], *arguments: Any, **keywords: Any) -> float:
    began = time.perf_counter()
    function(*arguments, **keywords)
    return time.perf_counter() - began


def measure(url: str, profile: Path, load: Callable[[], object], warm: bool) -> str:
    """The chat is sent a third of the way through the load. The step that is running then counts too."""
    if warm:
        load()
    alone = timed(load)
    with ThreadPoolExecutor() as pool:
        beside = pool.submit(timed, load)
        time.sleep(alone / 3)
        sent = time.perf_counter()
        first = chat(url, [f"Name a colour, {random.randrange(1000)}."], max_tokens=CHAT_TOKENS)
        whole = time.perf_counter() - sent
    steps = sum(sent < end <= first for end in profiled.step_ends(url, profile))
    return f"{steps} | {first - sent:.2f} | {whole:.2f} | {alone:.2f} | {beside.result() / alone:.2f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to the server.")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub id or a folder")
    parser.add_argument("--tokens", type=int, default=8000, help="in the long prompt")
    parser.add_argument("--choices", type=int, default=256)
    parser.add_argument("--messages", type=int, default=800, help="in each agent's history; an even number")
    args, flags = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as folder:
        profile = Path(folder, "profile.json")
        with started("radixserve", checkpoint(args.model), Path(), *flags, profile=profile) as (url, _):
            chat(url, ["Warm up."], max_tokens=CHAT_TOKENS, regex="[a-z]+")
            print(f"The chat alone takes {timed(chat, url, ['Name a bird.'], max_tokens=CHAT_TOKENS):.2f} s.")
            print(
                "| beside | steps to first token | first token (s) | whole chat (s) | load alone (s) ", end=""
            )
            print("| load's time with the chat / alone |\n|-|-|-|-|-|-|")
            for name, load in loads(url, args).items():
                print(f"| {name} | {measure(url, profile, load, warm='cached' in name)} |", flush=True)


if __name__ == "__main__":
    main()
