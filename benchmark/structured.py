"""What a JSON schema costs its own requests and their neighbours, through a real server."""

import argparse
import json
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from benchmark.peers import checkpoint
from benchmark.servers import running

PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 30},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "role": {"enum": ["student", "teacher", "retired"]},
        "hobbies": {"type": "array", "items": {"type": "string", "maxLength": 20}, "maxItems": 3},
        "story": {"type": "string"},
    },
    "required": ["name", "age", "role", "hobbies", "story"],
    "additionalProperties": False,
}
# Too many people to finish, so that every request writes all its tokens.
SCHEMA = {"type": "array", "items": PERSON, "minItems": 1000}
CONSTRAINED = {
    "response_format": {"type": "json_schema", "json_schema": {"name": "people", "schema": SCHEMA}}
}
PENALISED = {"repetition_penalty": 1.1, "frequency_penalty": 0.1}


def ask(url: str, number: int, tokens: int, fields: dict[str, Any]) -> float:
    """When the answer came."""
    messages = [{"role": "user", "content": f"List the people of village {number} in JSON."}]
    body = {
        "messages": messages,
        "max_tokens": tokens,
        "ignore_eos": True,
        "temperature": 0.7,
        "seed": number,
    }
    data, headers = json.dumps(body | fields).encode(), {"Content-Type": "application/json"}
    request = urllib.request.Request(f"{url}/v1/chat/completions", data, headers)
    with urllib.request.urlopen(request, timeout=7200) as response:
        reply = json.load(response)
    if (written := reply["usage"]["completion_tokens"]) != tokens:
        raise SystemExit(f"The server wrote {written} tokens, not {tokens}.")
    text = reply["choices"][0]["message"]["content"]
    if fields is CONSTRAINED and not "".join(text.split()).startswith('[{"name":"'):
        raise SystemExit(f"The server did not keep to the schema: {text!r}")
    return time.perf_counter()


def seconds(url: str, tokens: int, requests: list[dict[str, Any]]) -> float:
    """Until those like the first are answered. All are sent at once."""
    started = time.perf_counter()
    with ThreadPoolExecutor(len(requests)) as pool:
        ends = list(pool.map(lambda i: ask(url, i, tokens, requests[i]), range(len(requests))))
    return max(end for end, fields in zip(ends, requests, strict=True) if fields == requests[0]) - started


def report(url: str, count: int, tokens: int, repeat: int) -> None:
    loads = {"plain": [{}] * count, "schema": [CONSTRAINED] * count, "penalties": [PENALISED] * count}
    if count > 1:
        loads["plain beside schema"] = [CONSTRAINED if i % 2 else {} for i in range(count)]
    # The loads take turns, so that drift hits all alike. The first round fills the cache.
    rounds = [{name: seconds(url, tokens, load) for name, load in loads.items()} for _ in range(repeat + 1)]
    best = {name: min(times[name] for times in rounds[1:]) for name in loads}
    for name, taken in best.items():
        print(f"| {count} | {name} | {tokens / taken:.1f} | {best['plain'] / taken:.3f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub id or a folder")
    parser.add_argument("--requests", type=int, nargs="+", default=[1, 32], help="at once")
    parser.add_argument("--tokens", type=int, default=128, help="written by each")
    parser.add_argument("--repeat", type=int, default=3, help="the best of this many runs counts")
    args = parser.parse_args()

    with running("radixserve", checkpoint(args.model), Path()) as url:
        print("| requests | load | tokens a second, each | of plain's |\n| - | - | - | - |")
        for count in args.requests:
            report(url, count, args.tokens, args.repeat)


if __name__ == "__main__":
    main()
