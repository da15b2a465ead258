"""Whether the host could hold a GPU back: its work alone, over an engine that takes no time."""

import argparse
import asyncio
import gc
import json
import resource
import statistics
import time
from pathlib import Path

from msgspec import msgpack

from benchmark import stand_in
from benchmark.dataset import add_data_path, load_problems, shots
from benchmark.servers import running
from radixserve.models.files import fetch_metadata
from radixserve.scheduler.messages import Generate
from radixserve.scheduler.options import Options
from radixserve.server.text.tokenizer import Tokenizer

RUNNING = 256
TOKENS = 150


def step_times(prompts: list[list[int]], lengths: list[int], kind: str) -> list[float]:
    """Milliseconds for each step with a full batch. Every request streams, and its messages are encoded."""
    options = Options(max_running_requests=min(RUNNING, len(prompts)))
    scheduler, _ = stand_in.start("", Path(), options, kind)
    for i, (prompt, length) in enumerate(zip(prompts, lengths, strict=True)):
        scheduler.handle(Generate(i, prompt, length, stop_ids=[0], temperature=1, seed=i))
    times = []
    while scheduler.busy:
        started = time.perf_counter()
        outputs = scheduler.step()
        msgpack.encode(outputs)
        elapsed = time.perf_counter() - started
        finished = sum(bool(output.finish) for output in outputs)
        if len(scheduler.planner.running) + finished == options.max_running_requests:
            times.append(1000 * elapsed)
    return times


async def _ask(port: int, prompt: str, stream: bool) -> int:
    """A bare client: it shares the cores with the server."""
    fields = {
        "prompt": prompt,
        "temperature": 0,
        "max_tokens": TOKENS,
        "stop": ["Question"],
        "stream": stream,
    }
    body = json.dumps({**fields, "stream_options": {"include_usage": True}}).encode()
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    head = (
        b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\nContent-Length: %d\r\n\r\n"
    )
    writer.write(head % len(body) + body)
    reply = await reader.read()
    writer.close()
    if not reply.startswith(b"HTTP/1.1 200"):
        raise SystemExit(f"The server refused a request: {reply.decode()}")
    usage, _ = json.JSONDecoder().raw_decode(reply.rpartition(b'"usage":')[2].decode())
    return usage["completion_tokens"]


async def tokens_a_second(port: int, prompts: list[str], stream: bool) -> float:
    started = time.perf_counter()
    written = await asyncio.gather(*(_ask(port, prompt, stream) for prompt in prompts))
    return sum(written) / (time.perf_counter() - started)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_data_path(parser)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="for its tokenizer")
    parser.add_argument("--num-questions", type=int, default=1319)
    parser.add_argument("--repeat", type=int, default=3)
    args = parser.parse_args()

    problems, folder = load_problems(args.data_path), fetch_metadata(args.model)
    prefix, asked = shots(problems[:8]), problems[: args.num_questions]
    prompts, tokenizer = [prefix + problem.asked for problem in asked], Tokenizer(folder)
    ids = [tokenizer.encode(prompt, add_special_tokens=True) for prompt in prompts]
    real = [len(tokenizer.encode(problem.answer, add_special_tokens=False)) for problem in asked]
    gc.freeze()  # as the scheduler process does
    loads = [(kind, f"{TOKENS} tokens each", [TOKENS] * len(ids)) for kind in stand_in.KINDS]
    for kind, name, lengths in [*loads, ("full", "true answers' lengths", real)]:
        runs = [step_times(ids, lengths, kind) for _ in range(args.repeat)]
        mean, median = (statistics.median(map(f, runs)) for f in (statistics.mean, statistics.median))
        print(f"Scheduler, {kind} cache, {name}: {mean:.2f} ms a step on average, median {median:.2f} ms")

    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    with running("stand-in", folder, Path()) as url:
        port = int(url.rpartition(":")[2])
        for name, stream in (("whole replies", False), ("streamed", True)):
            rates = [asyncio.run(tokens_a_second(port, prompts, stream)) for _ in range(args.repeat)]
            print(f"HTTP, {name}: {statistics.median(rates):,.0f} output tokens a second")


if __name__ == "__main__":
    main()
