"""Few-shot GSM8K against a running server: accuracy and throughput."""

import argparse
import json
import re
import resource
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmark.client import add_address, complete
from benchmark.dataset import add_data_path, load_problems, shots


def last_number(text: str) -> float | None:
    numbers = re.findall(r"(?:(?<![\w)])-)?\d+(?:\.\d+)?", re.sub(r"(?<=\d),(?=\d{3})", "", text))
    return float(numbers[-1]) if numbers else None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_address(parser)
    add_data_path(parser)
    parser.add_argument("--num-shots", type=int, default=8)
    parser.add_argument("--num-questions", type=int, default=1319)
    parser.add_argument("--parallel", type=int, default=1319)
    parser.add_argument("--output", type=Path, help="write each answer's text here, as a line of JSON")
    args = parser.parse_args()

    problems = load_problems(args.data_path)
    prefix, asked = shots(problems[: args.num_shots]), problems[: args.num_questions]
    url = f"http://{args.host}:{args.port}"
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))

    started = time.perf_counter()
    with ThreadPoolExecutor(args.parallel) as pool:
        replies = list(
            pool.map(lambda p: complete(url, prefix + p.asked, max_tokens=512, stop=["Question"]), asked)
        )
    seconds = time.perf_counter() - started

    texts = [reply["choices"][0]["text"] for reply in replies]
    answers = [last_number(text) for text in texts]
    right = sum(answer == last_number(problem.answer) for answer, problem in zip(answers, asked, strict=True))
    written = sum(reply["usage"]["completion_tokens"] for reply in replies)
    print(f"Accuracy: {right / len(asked):.3f}")
    print(f"Invalid: {answers.count(None) / len(asked):.3f}")
    print(f"Latency: {seconds:.3f} s")
    print(f"Output throughput: {written / seconds:.3f} token/s")
    if args.output:
        args.output.write_text("".join(json.dumps(text) + "\n" for text in texts))


if __name__ == "__main__":
    main()
