"""Pins, /cache/explain, /metrics and /dashboard, on servers with tiny pools."""

import random
import re
import shutil
import string
import urllib.request

import anthropic
import pytest
from playwright.sync_api import expect, sync_playwright
from prometheus_client.parser import text_string_to_metric_families

from tests.servers import serving

POOL = 1600
MARK = {"cache_control": {"type": "ephemeral", "ttl": "1h"}}


def words(seed, length=200):
    """A token a character."""
    return "".join(random.Random(seed).choices(string.ascii_lowercase, k=length))


def chat(system, question):
    return [{"role": "system", "content": system}, {"role": "user", "content": question}]


def cached(server, messages, **fields):
    reply = server.client.chat.completions.create(
        model="", messages=messages, max_tokens=1, extra_body=fields
    )
    return reply.usage.prompt_tokens_details.cached_tokens


def flood(server, pools=10):
    rng = random.Random(pools)
    prompts = [rng.choices(range(256), k=200) for _ in range(pools * POOL // 200)]
    server.client.completions.create(model="", prompt=prompts, max_tokens=1)


def explain(server, messages=None, **fields):
    status, reply = server.send("/cache/explain", {"model": "any", "messages": messages, **fields})
    assert status == 200, reply
    return reply


def metrics(server):
    with urllib.request.urlopen(f"{server.url}/metrics") as response:
        families = text_string_to_metric_families(response.read().decode())
    samples = (sample for family in families for sample in family.samples)
    return {":".join([s.name.removeprefix("radixserve_"), *s.labels.values()]): s.value for s in samples}


@pytest.fixture(scope="module")
def servers(tiny):
    flags = "--max-total-tokens", POOL, "--threads", 1, "--served-model-name", "<b>tiny</b>"
    with (
        serving("serve", tiny("gpt-oss"), *flags, "--chunked-prefill-size", 100) as window,
        serving("serve", tiny("qwen3-next"), *flags, "--max-mamba-cache-size", 16) as recurrent,
    ):
        yield {"window": window, "recurrent": recurrent}
        logs = window.log.read_text() + recurrent.log.read_text()
        assert "Traceback" not in logs, logs


@pytest.fixture(params=["window", "recurrent"])
def each(servers, request):
    assert servers[request.param].flush()
    return servers[request.param]


@pytest.fixture
def window(servers):
    assert servers["window"].flush()
    return servers["window"]


@pytest.fixture
def recurrent(servers):
    assert servers["recurrent"].flush()
    return servers["recurrent"]


@pytest.mark.parametrize(
    ("messages", "fields"),
    [
        (chat([{"type": "text", "text": words(0), **MARK}], "one"), {}),
        ([chat(words(0), "")[0] | MARK, {"role": "user", "content": "one"}], {}),
        (chat(words(0), "one"), MARK),
        (chat(words(0), "one"), {"prompt_cache_retention": "24h"}),
    ],
    ids=["part", "message", "request", "retention"],
)
def test_a_pinned_system_prompt_survives_a_flood(each, messages, fields):
    cached(each, messages, **fields)
    cached(each, chat(words(1), "one"))
    flood(each)
    assert cached(each, chat(words(0), "two")) > 200 > cached(each, chat(words(1), "two"))


def test_a_state_is_saved_at_a_marked_block(recurrent):
    client = anthropic.Anthropic(base_url=recurrent.url, api_key="tests", max_retries=0)

    def read(time, **mark):
        system = [{"type": "text", "text": words(0), **mark}, {"type": "text", "text": f"{time} is the time"}]
        messages = [{"role": "user", "content": "Hi"}]
        return client.messages.create(model="", system=system, messages=messages, max_tokens=1).usage

    assert read("1:00", **MARK).cache_read_input_tokens == 0
    flood(recurrent)
    found = explain(recurrent, chat(words(0) + "2:00", "Hi"))
    assert (
        found["after"].startswith("2:00") and read("2:00").cache_read_input_tokens == found["cached_tokens"]
    )


def test_a_marked_tool_result_or_tool_is_pinned(window):
    call = {"type": "tool_use", "id": "a", "name": "f", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "a", "content": words(0, 50)}
    turns = [("user", "Hi"), ("assistant", [call]), ("user", [result | MARK])]
    body = {"max_tokens": 1, "messages": [{"role": role, "content": content} for role, content in turns]}
    tokens = window.send("/v1/messages", body)[1]["usage"]["input_tokens"]
    assert metrics(window)["pool_pinned:full"] == tokens
    assert window.flush()
    tools = [{"name": "first", "input_schema": {}, **MARK}, {"name": "second", "input_schema": {}}]
    window.send("/v1/messages", {"max_tokens": 1, "messages": body["messages"][:1], "tools": tools})
    flood(window, 2)
    found = explain(window, body["messages"][:1], tools=[{"function": {"name": t["name"]}} for t in tools])
    assert found["after"].startswith("second")


@pytest.mark.parametrize(
    "fields",
    [{"cache_control": {"ttl": "25h"}}, {"cache_control": "yes"}, {"prompt_cache_retention": "forever"}],
)
@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages"])
def test_a_bad_pin_is_named(window, path, fields):
    body = {"messages": chat("a", "b")[1:], "prompt": "a", "input": "a", "max_tokens": 1, **fields}
    body.pop("prompt" if path == "/v1/responses" else "", None)
    status, reply = window.send(path, body)
    assert status == 400 and next(iter(fields)) in reply["error"]["message"]


def test_explain_runs_nothing_and_foretells_the_hit(each):
    messages = chat(words(0), "Why?")
    before = metrics(each)
    assert [explain(each, messages, stream=True)["reason"] for _ in range(2)] == ["cold", "cold"]
    assert metrics(each) == before
    cached(each, messages)
    found = explain(each, messages)
    assert (found["reason"], found["tier"]) == ("hit", "device")
    assert found["cached_tokens"] == found["prompt_tokens"] - 1 == cached(each, messages)
    later = [*messages, {"role": "assistant", "content": "So."}, {"role": "user", "content": words(1)}]
    assert explain(each, later)["reason"] == "hit"
    assert explain(each, chat("X" + words(1), "Why?"))["reason"] == "cold"
    assert explain(each, prompt=[5])["reason"] == "cold"


def test_explain_finds_a_timestamp_and_shows_only_the_callers_text(each):
    cached(each, chat(f"It is 10:SECRET. {words(0)}", "Why?"))
    mine = chat(f"It is 10:42 é🦉. {words(0)}", "Why?")
    found = explain(each, mine)
    assert (found["reason"], found["message"]) == ("diverged", {"index": 0, "role": "system"})
    assert found["before"].endswith("It is 10:") and found["after"].startswith("42 é🦉")
    assert "SECRET" not in str(found)
    salted = explain(each, mine, cache_salt="other")
    assert (salted["reason"], salted["position"]) == ("cold", 0)


def test_explain_names_an_edited_message(window):
    messages = [{"role": ("user", "assistant")[i % 2], "content": words(i, 20)} for i in range(9)]
    cached(window, messages)
    for i in (1, 4, 8):
        found = explain(window, [*messages[:i], messages[i] | {"content": "Edited"}, *messages[i + 1 :]])
        assert found["message"]["index"] == i and found["after"].startswith("Edited")


def test_explain_tells_an_eviction_but_not_to_another_salt(each):
    cached(each, messages := chat(words(0), "Why?"))
    flood(each, 2)
    assert explain(each, messages)["reason"] == "evicted"
    assert explain(each, messages, cache_salt="other")["reason"] == "cold"


def test_explain_tells_a_missing_state(recurrent):
    recurrent.client.completions.create(model="", prompt=words(0), max_tokens=1)
    for prompt in (words(0)[:150] + "!?", [words(0)[:150] + "!?"]):
        found = explain(recurrent, prompt=prompt, logprobs=2)
        assert (found["reason"], found["cached_tokens"], found["message"]) == ("no_state", 0, None)


def test_explain_tells_a_missing_window(window):
    ids = random.Random(0).choices(range(97, 120), k=1000)
    window.client.completions.create(model="", prompt=ids, max_tokens=1)
    found = explain(window, prompt=[*ids[:300], 1, 2])
    assert found["reason"] == "no_window" and found["cached_tokens"] < 300


@pytest.mark.parametrize(
    "body",
    [{}, {"prompt": "a", "messages": []}, {"prompt": ["a", "b"]}, {"prompt": [10**9]}, {"messages": [1]}],
)
def test_explain_refuses_bad_bodies(window, body):
    assert window.send("/cache/explain", body)[0] == 400


def test_a_request_that_ends_on_its_first_token_has_a_time_to_first_token(window):
    before = metrics(window)["first_token_seconds_count"]
    window.client.completions.create(model="", prompt="Hi", max_tokens=1)
    assert metrics(window)["first_token_seconds_count"] == before + 1


def test_metrics_agree_with_replies(each):
    before = metrics(each)
    usages = [
        each.client.completions.create(
            model="", prompt=words(0), max_tokens=5, extra_body={"ignore_eos": True}
        ).usage
        for _ in range(3)
    ]
    new = {name: value - before[name] for name, value in metrics(each).items()}
    hits = sum(usage.prompt_tokens_details.cached_tokens for usage in usages)
    assert new["prompt_tokens_total"] == sum(usage.prompt_tokens for usage in usages)
    assert (
        new["cached_tokens_total:device"] == hits == new["prompt_tokens_total"] - new["computed_tokens_total"]
    )
    assert (new["output_tokens_total"], new["between_tokens_seconds_count"]) == (15, 12)
    assert new["finished_requests_total:length"] == 3 and new["request_seconds_sum"] > 0
    assert {new[f"{name}_seconds_bucket:+Inf"] for name in ("queue", "first_token", "request")} == {3}
    flood(each, 2)
    now = metrics(each)
    assert now["pool_available:full"] + now["pool_evictable:full"] == now["pool_capacity:full"] == POOL
    assert now["pool_evicted_total:full"] - before["pool_evicted_total:full"] >= POOL
    assert now["requests:running"] == now["requests:waiting"] == now["pool_usage:full"] == 0


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_the_dashboard_shows_the_cache_and_chats(window):
    cached(window, chat("SECRET " + words(0), "Why?"), **MARK)
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        problems, urls = [], []
        page.on("pageerror", lambda error: problems.append(error))
        page.on("request", lambda request: urls.append(request.url))
        page.goto(f"{window.url}/dashboard")
        expect.set_options(timeout=60_000)
        expect(page.locator("#model")).to_have_text("<b>tiny</b>")
        expect(page.locator("#tree rect.pinned").first).to_be_visible()
        expect(page.locator("#pools")).to_contain_text(re.compile(f"full pool.* of {POOL:,}.*window pool"))
        assert "SECRET" not in page.content() + str(window.send("/dashboard/data"))

        def say(text):
            expect(page.get_by_role("button")).to_be_enabled()
            page.get_by_label("Message").fill(text)
            page.get_by_role("button").click()

        say("<img src=x>")
        expect(page.locator(".usage")).to_contain_text(re.compile(r"\d+ of \d+ prompt tokens cached"))
        expect(page.locator(".user")).to_have_text("<img src=x>")
        expect(page.locator("#output small")).not_to_have_text("0 in all")
        say("a" * POOL)
        expect(page.locator(".usage").last).to_contain_text("Shorten the request")
    assert not problems and all(url.startswith(window.url) for url in urls)
