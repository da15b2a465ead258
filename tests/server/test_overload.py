"""Too much, too large and too slow, against a server with a cap on its memory."""

import asyncio
import http.client
import json
import resource
import socket
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import openai
import pytest

from radixserve.server.api import routing
from tests.server import faulty
from tests.server.test_faults import health, stream, whole
from tests.servers import megabytes, running, serving, wait_for

RUNNING, WAITING = 'requests{state="running"}', 'requests{state="waiting"}'
ENDLESS = {"prompt": "a", "max_tokens": 10**5}


LIMITS = f"--data={3 << 30}", "--nofile=1024:"


@pytest.fixture(scope="module")
def server(scripted):
    flags = "--max-running-requests", 2, "--max-queued-requests", 4
    with serving("serve", scripted, *flags, scheduler=faulty.__name__, limits=LIMITS) as started:
        yield started
        assert started.metrics()["restarts_total"] == 0
        scheduler = started.scheduler_pid
        started.process.terminate()
        assert started.process.wait(30) == 0 and not running(scheduler)
        assert "Traceback" not in started.log.read_text()


def post(server, body, path="/v1/completions"):
    """The connection, with nothing read."""
    connection = http.client.HTTPConnection("127.0.0.1", server.port, timeout=120)
    connection.request("POST", path, json.dumps(body))
    return closing(connection)


def load(server):
    now = server.metrics()
    return now[RUNNING], now[WAITING]


def test_a_full_queue_refuses_the_excess_and_finishes_the_rest(server):
    with ExitStack() as stack, ThreadPoolExecutor(18) as pool:
        for _ in range(2):
            stack.enter_context(post(server, ENDLESS))
        wait_for(lambda: load(server) == (2, 0))

        def ask(i):
            try:
                reply = server.client.completions.create(model="", prompt="a", stream=i % 2)
                return "".join(part.choices[0].text for part in (reply if i % 2 else [reply]))
            except openai.RateLimitError as error:
                return f"again in {error.response.headers['retry-after']}"

        asked = [pool.submit(ask, i) for i in range(18)]
        wait_for(lambda: sum(each.done() for each in asked) == 14)
        assert server.send("/health_generate")[0] == health(server) == 200
        stack.close()
        assert Counter(each.result() for each in asked) == {"again in 1": 14, faulty.answer("a", 16): 4}
    assert server.metrics()['http_errors_total{status="429"}'] >= 14


def test_leaving_stops_all_of_a_requests_work(server):
    with post(server, ENDLESS | {"stream": True}), post(server, ENDLESS):
        wait_for(lambda: load(server) == (2, 0))
        with post(server, ENDLESS | {"n": 2}):
            wait_for(lambda: load(server) == (2, 2))
        wait_for(lambda: load(server) == (2, 0), seconds=10)
    wait_for(lambda: load(server) == (0, 0), seconds=10)
    assert server.metrics()['pool_usage{pool="full"}'] == 0


def test_a_reader_that_stops_pauses_its_request_and_later_gets_all_of_it(server):
    length, body = 30_000, {"prompt": 2 * faulty.HURRY, "stream": True, "logprobs": 20}
    before = server.metrics()["output_tokens_total"]
    with post(server, body | {"max_tokens": length}) as connection:
        wait_for(lambda: server.metrics()["output_tokens_total"] > before)
        wait_for(lambda: load(server) == (0, 0))
        assert server.metrics()["output_tokens_total"] < before + length
        events = connection.getresponse().read().split(b"\n\n")[:-2]
    choices = [json.loads(event[6:])["choices"][0] for event in events]
    assert "".join(choice["text"] for choice in choices) == faulty.answer(2 * faulty.HURRY, length)
    assert [choice["finish_reason"] for choice in choices if choice["finish_reason"]] == ["length"]


def test_2000_connections_at_once_are_answered_or_refused(server):
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    body = b'{"prompt": "a", "max_tokens": 3}'
    head = b"POST /v1/completions HTTP/1.1\r\nHost: a\r\nConnection: close\r\nContent-Length: %d\r\n\r\n"

    async def ask(reader, writer):
        with closing(writer):
            writer.write(head % len(body) + body)
            reply = await reader.read()
        return reply.split()[1], next(iter(json.loads(reply.partition(b"\r\n\r\n")[2])))

    async def crowd():
        opened = await asyncio.gather(
            *(asyncio.open_connection("127.0.0.1", server.port) for _ in range(2000))
        )
        return await asyncio.gather(*(ask(*each) for each in opened))

    assert set(asyncio.run(asyncio.wait_for(crowd(), 120))) == {(b"200", "id"), (b"429", "error")}


def chat(**fields):
    return "/v1/chat/completions", {"messages": [{"role": "user", "content": "a"}], **fields}


def text(**fields):
    return "/v1/completions", {"prompt": "a", **fields}


PAST_A_LIMIT = {
    "alternatives": (lambda: chat(logprobs=True, top_logprobs=500_000), 400, "top_logprobs"),
    "bias": (lambda: text(logit_bias={"999999": 1}), 400, "Token ids"),
    "prompt": (lambda: text(prompt="word " * 2_000_000), 400, "characters"),
    "message": (lambda: chat(messages=[{"role": "user", "content": "word " * 2_000_000}]), 400, "characters"),
    "body": (lambda: ("/v1/completions", b" " * (80 << 20)), 413, "32 MiB"),
    "body for no route": (lambda: ("/nowhere", b" " * (20 << 20)), 404, "Not Found"),
    "nesting": (lambda: ("/v1/completions", b'{"prompt": ' + b"[" * 10**5), 400, "recursion"),
    "objects": (lambda: ("/v1/completions", b'{"prompt": [%b[]]}' % (b"[]," * 10**7)), 413, "brackets"),
    "numbers": (lambda: ("/v1/completions", b'{"prompt": [%b1]}' % (b"1," * 10**7)), 413, "commas"),
    "messages": (lambda: chat(messages=[{"role": "user", "content": ""}] * 20_000), 400, "16,384"),
    "tools": (lambda: chat(tools=[{"function": {"name": f"f{i}"}} for i in range(600)]), 400, "512"),
    "stops": (lambda: text(stop=["a"] * 100), 400, "64 strings"),
    "n": (lambda: text(n=10**9), 400, "2,048"),
    "prompts": (lambda: text(prompt=["a"] * 3000), 400, "2,048"),
    "tokens": (lambda: text(prompt="a" * 10**4, n=1000), 400, "4,194,304"),
    "scores": (lambda: text(prompt="a" * 10**4, n=100, echo=True, logprobs=20), 400, "4,194,304"),
    "logprobs": (lambda: text(n=128, max_tokens=10**5, logprobs=20), 400, "a request may hold"),
    "biases": (
        lambda: text(n=2048, logit_bias=dict.fromkeys(range(261), 1), stop_token_ids=[1] * 1024),
        400,
        "4,194,304",
    ),
    "grammars": (lambda: text(n=2048, json_schema={"const": "a" * 10**5}), 400, "4,194,304"),
    "schema": (lambda: text(json_schema={"enum": list(map(str, range(10**5)))}), 400, "262,144"),
}


@pytest.mark.parametrize("case", PAST_A_LIMIT)
def test_past_a_limit_comes_a_refusal_and_other_streams_go_on(server, case):
    request, status, cause = PAST_A_LIMIT[case]
    finish = stream(server, "good", 30)
    got, reply = server.send(*request())
    assert got == status and cause in reply["error"]["message"]
    finish()


def test_a_body_of_unknown_length_is_refused_once_it_is_too_long(server):
    with closing(http.client.HTTPConnection("127.0.0.1", server.port, timeout=120)) as connection:
        connection.request("POST", "/v1/messages", (b" " * (1 << 20) for _ in range(60)))
        response = connection.getresponse()
        assert response.status == 413 and json.load(response)["error"]["type"] == "request_too_large"


def test_the_memory_that_tokenizing_took_is_given_back(server):
    before, body = megabytes(server.process.pid), {"prompt": "far too long " * 30_000}
    with ThreadPoolExecutor(6) as pool:
        assert {status for status, _ in pool.map(server.send, ["/tokenize"] * 6, [body] * 6)} == {200}
    wait_for(lambda: megabytes(server.process.pid) < before + 20, seconds=20)


def test_unfinished_bodies_hold_bounded_memory_and_small_requests_pass_them(server):
    size, head = routing.MAX_BODY_BYTES, b"POST /generate HTTP/1.1\r\nHost: a\r\nContent-Length: %d\r\n\r\n"
    large = "/tokenize", b'{"prompt": "a"}' + b" " * (1 << 20)
    with ExitStack() as stack:
        for _ in range(routing.MAX_WAITING_BYTES // size):
            sender = stack.enter_context(socket.create_connection(("127.0.0.1", server.port)))
            sender.sendall(head % size + b" " * (size - 1))
        time.sleep(0.5)
        wait_for(lambda: server.send(*large)[0] == 429, seconds=20)
        assert whole(server, "a") == faulty.answer("a", 5)
    wait_for(lambda: server.send(*large)[0] == 200, seconds=20)
