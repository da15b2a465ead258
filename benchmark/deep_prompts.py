"""Chat requests that each extend the one before, which makes the tree thousands of nodes deep."""

import argparse
import statistics
import time

from openai import OpenAI

from benchmark.client import add_address

REQUESTS, ROW_REQUESTS = 5010, 501


def run(url: str, requests: int = REQUESTS) -> None:
    client = OpenAI(base_url=f"{url}/v1", api_key="tests", max_retries=0)

    print("| depth | median ms | slowest ms | prompt tokens computed | output tokens |\n|-|-|-|-|-|")
    started, total = time.perf_counter(), 0
    for first in range(0, requests, ROW_REQUESTS):
        depths = range(first, min(first + ROW_REQUESTS, requests))
        millis, computed, written = [], 0, 0
        for i in depths:
            sent = time.perf_counter()
            messages = [{"role": "user", "content": "hello！" + " i" * i}]
            usage = client.chat.completions.create(model="model", messages=messages, max_tokens=10).usage
            millis.append(1000 * (time.perf_counter() - sent))
            computed += usage.prompt_tokens - usage.prompt_tokens_details.cached_tokens
            written += usage.completion_tokens
        total += computed
        print(
            f"| {depths[0]}-{depths[-1]} | {statistics.median(millis):.0f} | {max(millis):.0f} "
            f"| {computed / len(depths):.1f} | {written / len(depths):.1f} |",
            flush=True,
        )
    print(f"\n{requests} requests in {time.perf_counter() - started:.0f} s")
    print(f"Prompt tokens computed: {total / requests:.2f} a request")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_address(parser)
    parser.add_argument("--num-requests", type=int, default=REQUESTS)
    args = parser.parse_args()
    run(f"http://{args.host}:{args.port}", args.num_requests)


if __name__ == "__main__":
    main()
