"""The front end's work for an agent's cached turn, and how long a one-line chat waits beside agents.

No model runs. The tokenizer is SmolLM2's, with each template's markers added as special tokens, as they are
in the template's own model.
"""

import argparse
import asyncio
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

from fastapi import FastAPI, Response
from transformers import AutoTokenizer

from radixserve.models.files import fetch_metadata
from radixserve.scheduler.messages import Ready
from radixserve.server.api.anthropic.bodies import MessageBody
from radixserve.server.api.openai.bodies import ChatBody
from radixserve.server.api.responses.bodies import ResponseBody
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
    """Return the CPU time to read a body, to prepare the first turn, and to prepare a later turn."""
    reading, preparing = [], []
    params = SamplingParams(max_tokens=1, cache_salt=f"{route} {count}")
    for body in turns(route, count, repeats):
        began = time.process_time()
        chat = PROTOCOLS[route][0].parse(body).chat()
        read = time.process_time()
        intake.chats([chat], params, stream=True, parse=True)
        reading.append(1000 * (read - began))
        preparing.append(1000 * (time.process_time() - read))
    return statistics.median(reading), preparing[0], statistics.median(preparing[1:])


def load_intake(template: Path | None, scratch: Path) -> Intake:
    folder = fetch_metadata(MODEL)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(MARKER.findall(template.read_text() if template else ""), special_tokens=True)
    tokenizer.save_pretrained(scratch)
    shutil.copyfile(folder / "config.json", scratch / "config.json")
    return Intake(Tokenizer(scratch, template and str(template)), READY)
