"""The front end's work for an agent's cached turn, and how long a one-line chat waits beside agents.

No model runs. Each template's markers are added to the model's tokenizer as special tokens, as they are in
the template's own model.

    python -m benchmark.agent_turns --templates templates/*.jinja
"""

import argparse
import asyncio
import gc
import itertools
import json
import re
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from fastapi import FastAPI, Request, Response
from transformers import AutoTokenizer

from radixserve.models.files import fetch_metadata
from radixserve.scheduler.messages import Ready
from radixserve.server.api.anthropic.bodies import MessageBody
from radixserve.server.api.app import handle_bodies_and_errors
from radixserve.server.api.lanes import in_lane
from radixserve.server.api.openai.bodies import ChatBody
from radixserve.server.api.responses.bodies import ResponseBody
from radixserve.server.api.routing import Route
from radixserve.server.text.intake import Intake
from radixserve.server.text.params import SamplingParams
from radixserve.server.text.tokenizer import Tokenizer

Json = dict[str, Any]

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
READY = Ready(2**18, 2**20, 2**20, 2**20, [0], wants_boundaries=True)
MARKER = re.compile(r"<\|\w+\|>|<\w+_of_turn>")
SYSTEM = "You are a careful engineer. Read the code before you change it. " * 100
SCHEMA = {"type": "object", "properties": {"path": {"type": "string", "description": "Where to look."}}}
TOOLS = [{"name": f"tool_{i}", "description": "Reads a file of the project. " * 10} for i in range(16)]
MARK = {"cache_control": {"type": "ephemeral"}}
CALLS_PER_TASK = 9


def history(count: int) -> list[Json]:
    """Return an agent's first `count` messages in OpenAI's form. Each task has calls, and then an answer."""
    messages: list[Json] = []
    while len(messages) < count:
        messages.append({"role": "user", "content": f"Find out why test {len(messages)} fails, and fix it."})
        for _ in range(CALLS_PER_TASK):
            name = f"call_{len(messages)}"
            function = {"name": "tool_1", "arguments": json.dumps({"path": f"src/{name}.py"})}
            call = {"id": name, "type": "function", "function": function}
            thought = f"The cause may be in {name}, so I will read that next."
            messages.append({"role": "assistant", "reasoning_content": thought, "tool_calls": [call]})
            result = f"def {name}(rows):\n    return sorted(rows, key=len)\n" * 4
            messages.append({"role": "tool", "tool_call_id": name, "content": result})
        messages.append({"role": "assistant", "content": "The rows were not sorted. It passes now."})
    return messages[:count]


def chat_body(messages: list[Json]) -> Json:
    """The four marks are on the last tool, the system prompt, and the last two turns."""
    tools = [{"type": "function", "function": tool | {"parameters": SCHEMA}} for tool in TOOLS]
    messages = [{"role": "system", "content": SYSTEM} | MARK, *messages]
    tools[-1], messages[-3], messages[-1] = tools[-1] | MARK, messages[-3] | MARK, messages[-1] | MARK
    return {"messages": messages, "tools": tools}


def messages_body(messages: list[Json]) -> Json:
    """The marks are where `chat_body` has them."""
    turns: list[Json] = []
    for message in messages:
        blocks = [{"type": "text", "text": message.get("content")}]
        if message["role"] == "tool":
            blocks = [
                {"type": "tool_result", "tool_use_id": message["tool_call_id"], "content": message["content"]}
            ]
        for call in message.get("tool_calls", ()):
            arguments = json.loads(call["function"]["arguments"])
            blocks = [
                {"type": "thinking", "thinking": message["reasoning_content"]},
                {"type": "tool_use", "id": call["id"], "name": "tool_1", "input": arguments},
            ]
        turns.append({"role": "assistant" if message["role"] == "assistant" else "user", "content": blocks})
    tools, system = [tool | {"input_schema": SCHEMA} for tool in TOOLS], {"type": "text", "text": SYSTEM}
    for marked in (tools[-1], system, turns[-3]["content"][-1], turns[-1]["content"][-1]):
        marked.update(MARK)
    return {"system": [system], "messages": turns, "tools": tools, "max_tokens": 1}


def responses_body(messages: list[Json]) -> Json:
    """The Responses API has no marks."""
    items: list[Json] = []
    for message in messages:
        if message["role"] == "tool":
            result = {"call_id": message["tool_call_id"], "output": message["content"]}
            items.append({"type": "function_call_output"} | result)
        elif "content" in message:
            items.append(message)
        for call in message.get("tool_calls", ()):
            thought = {"type": "text", "text": message["reasoning_content"]}
            items.append({"type": "reasoning", "content": [thought]})
            items.append({"type": "function_call", "call_id": call["id"]} | call["function"])
    tools = [tool | {"type": "function", "parameters": SCHEMA} for tool in TOOLS]
    return {"instructions": SYSTEM, "input": items, "tools": tools}


PROTOCOLS: dict[str, tuple[Any, Callable[[list[Json]], Json]]] = {
    "/v1/chat/completions": (ChatBody, chat_body),
    "/v1/messages": (MessageBody, messages_body),
    "/v1/responses": (ResponseBody, responses_body),
}


def turns(route: str, count: int, repeats: int) -> Iterator[bytearray]:
    """Yield the bodies of an agent's successive turns, from a history of about `count` messages on."""
    for length in range(count - 1, count + 2 * repeats, 2):
        yield bytearray(json.dumps(PROTOCOLS[route][1](history(length))).encode())


def turn_millis(intake: Intake, route: str, count: int, repeats: int) -> tuple[float, float, float]:
    """Return the CPU time of a first turn, of a cached turn, and of reading a cached turn's body."""
    reading, whole = [], []
    params = SamplingParams(max_tokens=1, cache_salt=f"{route} {count}")
    for body in turns(route, count, repeats):
        began = time.process_time()
        parsed = PROTOCOLS[route][0].parse(body)
        reading.append(1000 * (time.process_time() - began))
        intake.chats([parsed.chat()], params, stream=True, parse=True)
        del parsed
        whole.append(1000 * (time.process_time() - began))
    return whole[0], statistics.mean(whole[1:]), statistics.mean(reading[1:])


async def chat_millis(intake: Intake, agents: int, count: int) -> list[float]:
    """Return how long one-line chats take to pass the front end, while agents send turn after turn."""
    app = FastAPI()
    handle_bodies_and_errors(app)

    async def prepare(body: ChatBody) -> Response:
        params = SamplingParams(max_tokens=1, cache_salt=body.cache_salt)
        await in_lane(lambda: intake.chats([body.chat()], params, stream=True, parse=True))
        return Response()

    handle = Route("/", prepare).get_route_handler()

    async def post(body: bytes) -> float:
        async def receive() -> Json:
            return {"type": "http.request", "body": body}

        began = time.perf_counter()
        await handle(Request({"type": "http", "app": app, "headers": []}, receive))
        return 1000 * (time.perf_counter() - began)

    async def agent(bodies: list[bytes]) -> None:
        for body in itertools.cycle(bodies):
            await post(body)

    histories = [chat_body(history(length)) for length in range(count - 1, count + 16, 2)]
    bodies = [[json.dumps(h | {"cache_salt": str(i)}).encode() for h in histories] for i in range(agents)]
    hello = json.dumps({"messages": [{"role": "user", "content": "Hello"}]}).encode()
    for each in bodies:
        await post(each[0])
    tasks, millis = [asyncio.create_task(agent(each)) for each in bodies], []
    for i in range(20):
        await asyncio.sleep(0.02)
        millis.append(await post(hello.replace(b"Hello", b"Hello %d of %d" % (i, agents))))
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
    return millis


def load_intake(model: str, template: Path | None) -> Intake:
    folder = fetch_metadata(model)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(MARKER.findall(template.read_text() if template else ""), special_tokens=True)
    with tempfile.TemporaryDirectory() as scratch:
        tokenizer.save_pretrained(scratch)
        shutil.copyfile(folder / "config.json", Path(scratch, "config.json"))
        return Intake(Tokenizer(Path(scratch), template and str(template)), READY)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL, help="whose tokenizer to use")
    parser.add_argument("--templates", type=Path, nargs="+", default=[None], help="default: the model's own")
    parser.add_argument("--routes", nargs="+", choices=PROTOCOLS, default=list(PROTOCOLS))
    parser.add_argument("--messages", type=int, default=2000)
    parser.add_argument("--repeats", type=int, default=16, help="cached turns for each mean")
    args = parser.parse_args()
    short, long = args.messages // 10, args.messages
    print(f"CPU ms for a turn. Growth is from {short:,} to {long:,} messages.")
    print(f"| template | route | cached, {short:,} | cached, {long:,} | growth | reading's growth | first |")
    print("|-" * 7 + "|")
    for template in args.templates:
        intake, name = load_intake(args.model, template), template.stem if template else args.model
        gc.collect()
        gc.freeze()  # as the server does once it has started
        for route in args.routes:
            _, few, few_read = turn_millis(intake, route, short, args.repeats)
            first, many, many_read = turn_millis(intake, route, long, args.repeats)
            figures = (
                f"{few:.1f} | {many:.1f} | {many / few:.1f}x | {many_read / few_read:.1f}x | {first:.0f}"
            )
            print(f"| {name} | {route} | {figures} |", flush=True)
    print()
    for agents in (0, 8):
        millis = asyncio.run(chat_millis(intake, agents, 800))
        figures = f"median {statistics.median(millis):.1f} ms, worst {max(millis):.1f} ms"
        print(f"A one-line chat beside {agents} agents of 800 messages, with {name}: {figures}")


if __name__ == "__main__":
    main()
