"""SGLang's router, unchanged, in front of two servers."""

import contextlib
import json
import socket
import subprocess
import sys
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests.servers import serving, wait_for

pytest.importorskip("sglang_router")


def free_ports(count):
    with contextlib.ExitStack() as stack:
        taken = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [each.getsockname()[1] for each in taken]


def healthy_workers(url):
    with contextlib.suppress(OSError), urllib.request.urlopen(f"{url}/readiness", timeout=10) as response:
        return json.load(response)["healthy_workers"]


def test_its_cache_aware_policy_keeps_conversations_on_their_workers(scripted):
    with contextlib.ExitStack() as stack:
        flags = "serve", scripted, "--threads", 1, "--max-total-tokens", 65_536
        with ThreadPoolExecutor(2) as pool:
            workers = list(pool.map(stack.enter_context, [serving(*flags), serving(*flags)]))
        port, metrics_port = free_ports(2)
        # Both of its listeners are on every interface by default.
        words = f"--host 127.0.0.1 --port {port} --prometheus-host 127.0.0.1 --prometheus-port {metrics_port}"
        words += f" --policy cache_aware --log-level warn --worker-urls {workers[0].url} {workers[1].url}"
        command = [sys.executable, "-m", "sglang_router.launch_router", *words.split()]
        stack.callback(stack.enter_context(subprocess.Popen(command)).kill)
        url = f"http://127.0.0.1:{port}"
        wait_for(lambda: healthy_workers(url) == 2)
        client = openai.OpenAI(base_url=f"{url}/v1", api_key="tests", max_retries=0, timeout=120)

        def usage(*contents):
            roles = ["user", "assistant", "user"]
            messages = [{"role": role, "content": text} for role, text in zip(roles, contents, strict=False)]
            return client.chat.completions.create(model="m", messages=messages, max_tokens=1).usage

        # A new conversation goes to the first of the idlest workers.
        openings = [letter * 100 for letter in "ABCDEFGH"]
        firsts = [usage(text) for text in openings[:4]]
        with client.completions.create(model="m", prompt="z", temperature=0, max_tokens=60_000, stream=True):
            firsts += [usage(text) for text in openings[4:]]
        assert all(first.prompt_tokens_details.cached_tokens < 10 for first in firsts)
        assert all(usage(text, "Yes", "Why?").prompt_tokens_details.cached_tokens > 100 for text in openings)
        assert all(worker.send("/dashboard/data")[1]["counts"]["prompt_tokens"] > 800 for worker in workers)
        stream = client.completions.create(model="m", prompt="1", temperature=0, stream=True)
        assert "".join(chunk.choices[0].text for chunk in stream) == "ok END!x"
