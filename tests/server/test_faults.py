"""A scheduler that dies, freezes or hangs, and a server that is told to end."""

import os
import shutil
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import pytest

from radixserve.models.identity import identify
from radixserve.server.options import ServerOptions
from radixserve.server.startup import system_fingerprint
from tests.server import faulty
from tests.servers import running, serving, wait_for


def serve(model, *flags, **how):
    return serving("serve", model, *flags, scheduler=faulty.__name__, limits=["--core=0"], **how)


@pytest.fixture(scope="module")
def server(scripted):
    flags = "--max-restarts", 100, "--watchdog-timeout", 12, "--drain-timeout", 4
    # /health reports a frozen scheduler after 3 seconds. This replaces it soon after, and not after 10.
    sooner = "from radixserve.server import scheduler_process; scheduler_process.FROZEN_SECONDS = 4.5"
    with serve(scripted, *flags, prelude=sooner) as started:
        yield started


def stream(server, prompt, length):
    """It has begun. Gives a function that reads it to its end, and checks it."""
    chunks = server.client.completions.create(model="", prompt=prompt, max_tokens=length, stream=True)
    first = next(chunks).choices[0].text

    def finish():
        assert first + "".join(chunk.choices[0].text for chunk in chunks) == faulty.answer(prompt, length)

    return finish


def whole(server, prompt, length=5):
    status, reply = server.send("/v1/completions", {"prompt": prompt, "max_tokens": length})
    return reply["choices"][0]["text"] if status == 200 else (status, reply["error"]["message"])


def open_endless_requests(server):
    """Start a stream and a whole answer. Gives a function that checks that both have failed for a cause."""
    running_before, pool = server.metrics()['requests{state="running"}'], ThreadPoolExecutor(1)
    unstreamed = pool.submit(whole, server, "c", 10**5)
    wait_for(lambda: server.metrics()['requests{state="running"}'] > running_before)
    finish = stream(server, "b", 10**5)

    def fail(cause):
        with pool, pytest.raises(openai.APIError, match=cause):
            finish()
        status, message = unstreamed.result()
        assert status == 503 and cause in message

    return fail


def health(server):
    return server.send("/health")[0]


@pytest.mark.parametrize(("signum", "cause"), [(signal.SIGKILL, "signal 9"), (signal.SIGSTOP, "not respond")])
def test_a_dead_or_frozen_scheduler_is_a_pause(server, signum, cause):
    before, restarts = server.scheduler_pid, server.metrics()["restarts_total"]
    with ThreadPoolExecutor(2) as pool:
        unstreamed = pool.submit(whole, server, "whole", 150)
        finish = stream(server, "streamed", 150)
        os.kill(before, signum)
        status, reply = wait_for(lambda: (said := server.send("/health"))[0] != 200 and said, seconds=10)
        assert status == 503 and cause in reply["error"]["message"]
        newcomer = pool.submit(whole, server, "late")
        finish()
        assert unstreamed.result() == faulty.answer("whole", 150)
        assert newcomer.result() == faulty.answer("late", 5)
    assert health(server) == 200 and not running(before)
    assert server.metrics()["restarts_total"] == restarts + 1


def test_every_reply_has_the_models_fingerprint_even_after_restarts(server, scripted):
    asked, chat = {"model": "", "max_tokens": 3}, {"messages": [{"role": "user", "content": "a"}]}
    replies = []
    for route, prompt in (
        (server.client.completions, {"prompt": "a"}),
        (server.client.chat.completions, chat),
    ):
        replies.append(route.create(**asked, **prompt))
        replies += route.create(**asked, **prompt, stream=True, stream_options={"include_usage": True})
    expected = system_fingerprint(identify(str(scripted)), ServerOptions())
    assert {reply.system_fingerprint for reply in replies} == {expected}


def test_a_long_step_is_not_taken_for_a_fault(server):
    before, seen = server.scheduler_pid, set()
    with ThreadPoolExecutor(1) as pool:
        slow = pool.submit(whole, server, faulty.SLOW)
        while not slow.done():
            seen.add(health(server))
            time.sleep(0.1)
    assert seen == {200} and slow.result() == faulty.answer(faulty.SLOW, 5)
    assert server.scheduler_pid == before


@pytest.mark.parametrize("poison", [faulty.CRASH, faulty.RAISE])
def test_a_request_that_keeps_killing_the_scheduler_fails_alone(server, poison):
    streams = [stream(server, "bystander" * i, 200) for i in (1, 2, 3)]
    restarts = server.metrics()["restarts_total"]
    with pytest.raises(openai.InternalServerError, match="3 times") as failure:
        server.client.with_options(max_retries=2).completions.create(model="", prompt=f"secret {poison}")
    assert failure.value.status_code == 500
    for finish in streams:
        finish()
    assert server.metrics()["restarts_total"] == restarts + 3  # so the client did not send it again
    assert "secret" not in server.log.read_text()


def test_a_hung_step_ends_at_the_watchdog_and_restarts_run_out(scripted, tmp_path):
    model = shutil.copytree(scripted, tmp_path / "model")
    with serve(model, "--watchdog-timeout", 2, "--max-restarts", 2) as server:
        finish = stream(server, "a", 10**5)
        (model / faulty.REFUSAL).write_text("The weights are gone.")
        status, message = whole(server, faulty.HANG)
        assert status == 503 and "weights are gone" in message and "restarted 2 times" in message
        with pytest.raises(openai.APIError, match="weights are gone"):
            finish()
        assert server.process.wait(30) == 1
        assert "A step took over 2 seconds" in (log := server.log.read_text()) and "Traceback" not in log


def test_a_restart_that_never_ends_counts_as_failed(scripted, tmp_path):
    model = shutil.copytree(scripted, tmp_path / "model")
    # The reload gets --watchdog-timeout, however long the first load took.
    sooner = "from radixserve.server import link; link.RELOAD_FACTOR = 0"
    with serve(model, "--watchdog-timeout", 1, "--max-restarts", 1, prelude=sooner) as server:
        (model / faulty.DELAY).touch()
        status, message = whole(server, faulty.CRASH)
        assert status == 503 and "Loading the model again took over" in message
        assert server.process.wait(30) == 1


def test_ctrl_c_does_not_drain_and_a_killed_server_leaves_nothing_in_its_way(scripted, tmp_path):
    env = os.environ | {"TMPDIR": str(tmp_path)}
    with serve(scripted, env=env) as server, ThreadPoolExecutor(1) as pool:
        scheduler = server.scheduler_pid
        assert health(server) == 200
        pool.submit(whole, server, faulty.GRAB)
        wait_for(lambda: "nanosleep" in Path(f"/proc/{scheduler}/wchan").read_text() or health(server) != 200)
        server.process.kill()
        assert server.process.wait(30) == -9
        wait_for(lambda: not running(scheduler), seconds=10)
        assert "Traceback" not in server.log.read_text()
    assert not list(tmp_path.glob("radixserve-*"))
    with serve(scripted, "--drain-timeout", 1000, port=server.port) as server:
        scheduler, fail = server.scheduler_pid, open_endless_requests(server)
        assert health(server) == 200
        server.process.send_signal(signal.SIGINT)
        fail("shutting down")
        assert server.process.wait(30) == 130 and not running(scheduler)
        assert "Traceback" not in server.log.read_text()


def test_sigterm_refuses_new_work_and_lets_requests_finish_until_the_deadline(server):
    """This ends the shared server, so it must be the last test of the file."""
    earlier = len(server.log.read_text())
    scheduler, fail = server.scheduler_pid, open_endless_requests(server)
    assert health(server) == 200
    streams = [stream(server, "a" * i, 100) for i in (1, 2, 3)]
    unfinished = socket.create_connection(("127.0.0.1", server.port))
    unfinished.sendall(b"POST /generate HTTP/1.1\r\nHost: a\r\nContent-Length: 9\r\n\r\n{")
    server.process.terminate()

    def refuses():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", server.port))

    wait_for(refuses)
    for finish in streams:
        finish()
    fail("shutting down")
    assert server.process.wait(30) == 0 and not running(scheduler)
    assert "Traceback" not in server.log.read_text()[earlier:]
    unfinished.close()
