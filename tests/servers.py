"""Real servers, on loopback."""

import contextlib
import json
import os
import re
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from pathlib import Path

import openai

from benchmark.servers import WITH_SCHEDULER


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.02)
    return result


def running(pid):
    try:
        return "zombie" not in Path(f"/proc/{pid}/status").read_text()
    except OSError:
        return False


def megabytes(pid):
    """Of resident memory."""
    return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 1e6


def command(*arguments, scheduler=None, prelude=""):
    """With a `scheduler`, the front end first runs the Python code in `prelude`."""
    start = ["-c", prelude + WITH_SCHEDULER, scheduler] if scheduler else ["-m", "radixserve"]
    return [sys.executable, *start, *map(str, arguments)]


class Server:
    def __init__(self, process, log):
        self.process, self.log = process, log
        wait_for(lambda: "Ready in" in log.read_text() or process.poll() is not None)
        assert process.poll() is None, log.read_text()
        self.port = int(re.search(r"http://127.0.0.1:(\d+)", log.read_text())[1])
        self.url = f"http://127.0.0.1:{self.port}"
        self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key="tests", max_retries=0, timeout=120)

    @property
    def scheduler_pid(self):
        return int(Path(f"/proc/{self.process.pid}/task/{self.process.pid}/children").read_text())

    def send(self, path, body=None):
        """The status and JSON of a request that the openai client would not make."""
        data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        try:
            with urllib.request.urlopen(self.url + path, data, timeout=120) as response:
                return response.status, json.load(response)
        except urllib.error.HTTPError as error:
            return error.code, json.load(error)

    def metrics(self):
        with urllib.request.urlopen(f"{self.url}/metrics", timeout=120) as response:
            figures = re.findall(r"^radixserve_(\S+) (\S+)$", response.read().decode(), re.MULTILINE)
        return {name: float(value) for name, value in figures}

    def flush(self):
        return self.send("/flush_cache", b"")[1]["flushed"]


@contextlib.contextmanager
def serving(*arguments, scheduler=None, prelude="", port=0, limits=(), within=(), **how):
    """`limits` are flags of prlimit, and `within` is a command that executes the words after it."""
    words = [*within, *command(*arguments, "--port", port, scheduler=scheduler, prelude=prelude)]
    words = ["prlimit", *limits, *words] if limits else words
    with (
        tempfile.NamedTemporaryFile() as log,
        subprocess.Popen(words, stderr=log, **how) as process,
    ):
        try:
            yield Server(process, Path(log.name))
        finally:
            process.terminate()
