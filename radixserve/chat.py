"""`radixserve chat`: a terminal client that shows each turn's speed and cached tokens."""

import argparse
import json
import os
import re
import sys
import time
import urllib.error
import urllib.request
from collections.abc import Iterator
from typing import Any

from rich.console import Console

# Control characters are not printed, so that a model's output cannot send commands to the terminal.
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


class Refused(Exception):
    """The server answered with an error. The exception's text is the server's message."""


def _chunks(request: urllib.request.Request, body: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Send a chat request, and yield the chunks of its streamed answer."""
    body = body | {"stream": True, "stream_options": {"include_usage": True}}
    try:
        with urllib.request.urlopen(request, json.dumps(body).encode()) as response:
            for line in response:
                if line.startswith(b"data: {"):
                    if "error" in (chunk := json.loads(line[6:])):
                        raise Refused(chunk["error"]["message"])
                    yield chunk
    except urllib.error.HTTPError as error:
        raise Refused(json.load(error)["error"]["message"]) from None


def _turn(console: Console, request: urllib.request.Request, body: dict[str, Any]) -> dict[str, str]:
    """Print an answer as it comes, and return it as a message."""
    message, times, started = {"role": "assistant", "content": ""}, [], time.perf_counter()
    for chunk in _chunks(request, body):
        for choice in chunk["choices"]:
            times.append(time.perf_counter() - started)
            for field, style in (("reasoning_content", "dim"), ("content", None)):
                if text := choice["delta"].get(field):
                    if field == "content" and "reasoning_content" in message and not message[field]:
                        console.out("\n")  # a blank line between the reasoning and the answer
                    message[field] = message.get(field, "") + text
                    console.out(_CONTROLS.sub("", text), style=style, end="")
        if usage := chunk.get("usage"):
            cached, written = usage["prompt_tokens_details"]["cached_tokens"], usage["completion_tokens"]
            rate = f" at {(written - 1) / (times[-1] - times[0]):.0f} a second" if len(times) > 1 else ""
            console.out(
                f"\n[{cached:,} of {usage['prompt_tokens']:,} prompt tokens cached; "
                f"first token in {times[0]:.2f} s; {written:,} tokens{rate}]\n",
                style="dim",
            )
    return message


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(
        "radixserve chat", description="Chat with a running server. Ctrl-D ends it."
    )
    parser.add_argument("--url", default="http://127.0.0.1:30000", help="(default: %(default)s)")
    parser.add_argument("--api-key", help="(default: $RADIXSERVE_API_KEY)")
    parser.add_argument("--system", help="a system prompt")
    parser.add_argument("--temperature", type=float, help="(default: the model's)")
    parser.add_argument("--max-tokens", type=int, help="in each answer (default: the rest of the context)")
    args, console = parser.parse_args(argv), Console(highlight=False)
    url = args.url.rstrip("/").removesuffix("/v1") + "/v1/chat/completions"
    headers = {"Content-Type": "application/json"}
    if key := args.api_key or os.environ.get("RADIXSERVE_API_KEY", "").strip():
        headers["Authorization"] = f"Bearer {key}"
    history = [{"role": "system", "content": args.system}] if args.system else []
    while True:
        try:
            line = input("> ")
        except (EOFError, KeyboardInterrupt):
            return console.out()
        if not line.strip():
            continue
        asked = [*history, {"role": "user", "content": line}]
        body = {"messages": asked, "temperature": args.temperature, "max_tokens": args.max_tokens}
        try:
            history = [*asked, _turn(console, urllib.request.Request(url, headers=headers), body)]
        except KeyboardInterrupt:
            console.out("\n[stopped, and left out of the history]\n", style="dim")
        except Refused as error:
            console.out(_CONTROLS.sub("", f"\n{error}\n"), style="red")
        except (OSError, ValueError) as error:
            sys.exit(f"radixserve: No answer from {args.url} ({error}). Start a server, or pass --url.")
