"""A minimal completions client. It shares the cores with the server, so it must cost little."""

import argparse
import json
import time
import urllib.request
from collections.abc import Iterator
from typing import Any


def add_address(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int, default=30000)


def _post(url: str, prompt: str | list[int], **fields: Any) -> Any:
    body = json.dumps({"model": "model", "prompt": prompt, "temperature": 0, **fields}).encode()
    request = urllib.request.Request(f"{url}/v1/completions", body, {"Content-Type": "application/json"})
    return urllib.request.urlopen(request, timeout=7200)


def complete(url: str, prompt: str | list[int], **fields: Any) -> dict[str, Any]:
    """One greedy completion."""
    with _post(url, prompt, **fields) as response:
        return json.load(response)


def chunks(url: str, prompt: str | list[int], **fields: Any) -> Iterator[tuple[float, str]]:
    """The same, streamed: when each piece of text came. Leaving early ends the request."""
    # With log-probabilities a chunk comes for every token, and not only for those that complete some text.
    with _post(url, prompt, stream=True, logprobs=0, **fields) as response:
        for line in response:
            if line.startswith(b"data: {"):
                yield time.perf_counter(), json.loads(line[5:])["choices"][0]["text"]
