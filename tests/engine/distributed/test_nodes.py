"""Ranks as an operator meets them: under a scheduler process, and on two machines."""

import contextlib
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from pytest import approx

from radixserve import LLM, SamplingParams
from tests.servers import command, serving, wait_for

ADDRESSES = ["192.0.2.1", "192.0.2.2"]  # Their namespaces have no route to anywhere else.
PROMPT = list(range(40, 110))
# It stands for the scheduler process, and is idle once it has answered.
NODE_0 = """
import json, sys, time
from pathlib import Path
from radixserve.scheduler.messages import Generate
from radixserve.scheduler.options import Options
from radixserve.scheduler.startup import start_scheduler

folder, prompt, options = json.loads(sys.argv[1])
scheduler, _ = start_scheduler(folder, Path(folder), Options(dtype="float32", threads=1, **options))
answers = []
for number in range(2):
    scheduler.handle(Generate(number, prompt, 5, temperature=0, top_logprobs=0))
    outputs = []
    while scheduler.busy:
        outputs += scheduler.step()
    answers.append([score.logprob for output in outputs for score in output.scores])
print(json.dumps(answers), flush=True)
time.sleep(600)
"""


@contextlib.contextmanager
def running(*words):
    with subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


def node_0(folder, *within, **options):
    arguments = json.dumps([str(folder), PROMPT, {"tp_size": 2} | options])
    return running(*within, sys.executable, "-c", NODE_0, arguments)


def children(pid):
    return list(map(int, Path(f"/proc/{pid}/task/{pid}/children").read_text().split()))


def gone(pid):
    try:
        return "zombie" in Path(f"/proc/{pid}/status").read_text()
    except OSError:
        return True


@pytest.fixture
def machines():
    """For each of two network namespaces, the words that run a command in it."""
    names = [f"radixserve-test-{os.getpid()}-{node}" for node in range(2)]
    steps = [f"netns add {name}" for name in names]
    steps.append(f"-n {names[0]} link add wire type veth peer name wire netns {names[1]}")
    for name, address in zip(names, ADDRESSES, strict=True):
        steps += [f"-n {name} addr add {address}/30 dev wire"]
        steps += [f"-n {name} link set {device} up" for device in ("lo", "wire")]
    with contextlib.ExitStack() as made:
        try:
            for step in map(str.split, steps):
                subprocess.run(["ip", *step], check=True, capture_output=True)
                if step[0] == "netns":
                    made.callback(subprocess.run, ["ip", "netns", "delete", step[-1]])
        except (OSError, subprocess.CalledProcessError) as error:
            pytest.skip(f"needs iproute2, and the right to make network namespaces: {error}")
        yield [["ip", "netns", "exec", name] for name in names]


def test_a_second_node_gives_one_ranks_logprobs_and_joins_again_after_either_end_dies(tiny, machines):
    folder, meeting = tiny("qwen3-next"), {"nnodes": 2, "dist_init_addr": f"{ADDRESSES[0]}:5000"}
    params = SamplingParams(temperature=0, max_tokens=5, logprobs=0, ignore_eos=True)
    (whole,) = LLM(folder, dtype="float32").generate(PROMPT, params)
    expected = [approx([entry.logprob for entry in whole.logprobs], abs=0.002)] * 2
    flags = ["--tp-size", 2, "--nnodes", 2, "--node-rank", 1, "--dist-init-addr", meeting["dist_init_addr"]]

    with running(*machines[1], *command("serve", folder, *flags, "--threads", 1)) as node:
        with node_0(folder, *machines[0], **meeting) as scheduler:
            assert json.loads(scheduler.stdout.readline()) == expected
            (first,) = children(node.pid)
        wait_for(lambda: gone(first), seconds=10)

        with node_0(folder, *machines[0], **meeting) as scheduler:
            assert json.loads(scheduler.stdout.readline()) == expected
            (second,) = children(node.pid)
            os.kill(second, signal.SIGKILL)
            assert scheduler.wait(10) == 1
            assert "Rank 1 has ended, or its machine cannot be reached." in scheduler.stderr.read()

        (third,) = wait_for(lambda: set(children(node.pid)) - {second})
        node.terminate()
        assert node.wait(10) == 0 and gone(third)
        assert "Traceback" not in node.stderr.read()


def test_a_killed_rank_is_a_pause_for_a_stream(tiny):
    with serving("serve", tiny(), "--tp-size", 2, "--max-total-tokens", 1000) as server:
        asked = {"model": "", "prompt": PROMPT, "seed": 1, "max_tokens": 400, "logprobs": 0}
        asked["extra_body"] = {"ignore_eos": True}
        (alone,) = server.client.completions.create(**asked).choices
        scheduler = server.scheduler_pid
        (worker,) = children(scheduler)
        assert os.getpgid(worker) == scheduler
        stream = server.client.completions.create(**asked, stream=True)
        chunks = [next(stream)]
        os.kill(worker, signal.SIGKILL)
        scores = [each for chunk in [*chunks, *stream] for each in chunk.choices[0].logprobs.token_logprobs]
        assert scores == alone.logprobs.token_logprobs
        assert server.metrics()["restarts_total"] == 1 and gone(scheduler)
        assert "Rank 1 ended with signal 9." in server.log.read_text()


@pytest.mark.parametrize("frozen", [False, True])
def test_a_worker_that_is_starting_or_frozen_ends_with_its_parent(frozen):
    script = (
        "import time; from radixserve.engine.distributed.processes import *; "
        "started = start_workers(EngineOptions(tp_size=2), ('127.0.0.1', 0)); "
        "print(started[1].pid, flush=True); time.sleep(600)"
    )
    with running(sys.executable, "-c", script) as parent:
        worker = int(parent.stdout.readline())
        assert not gone(worker)
        if frozen:
            wait_for(lambda: "libtorch" in Path(f"/proc/{worker}/maps").read_text())
            os.kill(worker, signal.SIGSTOP)
    wait_for(lambda: gone(worker), seconds=10)
