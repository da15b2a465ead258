"""Starts each server under test on loopback, with its usage reports off."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from pathlib import Path

START_SECONDS = 900
STAND_IN = """
import sys
from radixserve.server.launch import ServerOptions, serve
serve(sys.argv[1], ServerOptions(port=int(sys.argv[2])), "benchmark.stand_in")
"""


def _command(name: str, model: Path, peers: Path, port: int) -> tuple[list[object], dict[str, object]]:
    if name == "vllm":
        command = [
            peers / "vllm/bin/vllm",
            "serve",
            model,
            "--served-model-name",
            "model",
            "--dtype",
            "bfloat16",
        ]
        return [*command, "--host", "127.0.0.1", "--port", port], {
            "PATH": f"{peers}/vllm/bin:{os.environ['PATH']}",
            "LD_PRELOAD": f"libtcmalloc_minimal.so.4:{peers}/vllm/lib/libiomp5.so",
            "VLLM_CPU_KVCACHE_SPACE": 4,
            "VLLM_CPU_OMP_THREADS_BIND": ",".join(map(str, sorted(os.sched_getaffinity(0)))),
            "VLLM_NO_USAGE_STATS": 1,
            # Given no address, it probes a public one to learn its own.
            "VLLM_HOST_IP": "127.0.0.1",
            "GLOO_SOCKET_IFNAME": "lo",
        }
    if name == "openvino":
        consent = peers / "home/intel/openvino_telemetry"
        consent.parent.mkdir(parents=True, exist_ok=True)
        consent.write_text("0")
        script = Path(__file__).parent / "peers/openvino_http.py"
        return [peers / "openvino/bin/python", script, peers / "model.gguf", port], {"HOME": peers / "home"}
    if name == "stand-in":
        return [sys.executable, "-c", STAND_IN, model, port], {"PYTHONPATH": Path(__file__).parents[1]}
    flags = ["--disable-radix-cache"] if name == "no-cache" else []
    return [sys.executable, "-m", "radixserve", "serve", model, "--port", port, *flags], {}


def _answers(url: str) -> bool:
    try:
        with urllib.request.urlopen(f"{url}/health", timeout=5):
            return True
    except OSError:
        return False


@contextlib.contextmanager
def running(name: str, model: Path, peers: Path, *flags: str) -> Iterator[str]:
    """The URL of a server that is ready, until the block ends."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command, settings = _command(name, model, peers, port)
    env = {
        key: str(value)
        for key, value in {**os.environ, "DO_NOT_TRACK": 1, "HF_HUB_OFFLINE": 1, **settings}.items()
    }
    url, started = f"http://127.0.0.1:{port}", time.monotonic()
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen(
            [*map(str, command), *flags], env=env, stdout=log, stderr=log, process_group=0
        ) as process,
    ):
        try:
            while not _answers(url):
                if process.poll() is not None or time.monotonic() - started > START_SECONDS:
                    log.seek(0)
                    raise SystemExit(f"{name} did not start:\n{log.read()[-4000:]}")
                time.sleep(0.1)
            print(f"{name}: ready in {time.monotonic() - started:.1f} s", file=sys.stderr)
            yield url
        finally:
            process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(20)
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
