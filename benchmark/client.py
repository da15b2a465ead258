"""A minimal completions client. It shares the cores with the server, so it must cost little."""

import argparse
import json
import urllib.request
from typing import Any


def add_address(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int, default=30000)


def complete(url: str, prompt: str, **fields: Any) -> dict[str, Any]:
    """One greedy completion."""
    body = json.dumps({"model": "model", "prompt": prompt, "temperature": 0, **fields}).encode()
    request = urllib.request.Request(f"{url}/v1/completions", body, {"Content-Type": "application/json"})
    with urllib.request.urlopen(request, timeout=7200) as response:
        return json.load(response)
