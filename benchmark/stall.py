"""The longest that a running stream waits for a token while a long prompt is computed."""

import argparse
import random
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path
from statistics import median

from benchmark.client import chunks, complete
from benchmark.peers import checkpoint
from benchmark.servers import running
from benchmark.shapes import CPU_SHAPES, write_shape
from radixserve.models.files import fetch_metadata


def gaps_beside_prompt(url: str, tokens: int) -> list[float]:
    prompt, times = [random.randrange(100, 250) for _ in range(tokens)], []
    with ThreadPoolExecutor() as pool:
        long = None
        for at, _ in chunks(url, "Once upon a time", max_tokens=tokens, ignore_eos=True):
            times.append(at)
            if long and long.done():
                long.result()
                break
            long = long or pool.submit(complete, url, prompt, max_tokens=1)
    return [later - earlier for earlier, later in pairwise(times)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to the server.")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub id or a folder")
    parser.add_argument("--shape", choices=CPU_SHAPES, help="dummy weights, behind the tokenizer of --model")
    parser.add_argument("--tokens", type=int, default=8000, help="in the prompt")
    args, flags = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as folder:
        if args.shape:
            write_shape(CPU_SHAPES[args.shape], fetch_metadata(args.model), Path(folder))
            flags += ["--load-format", "dummy"]
        model = Path(folder) if args.shape else checkpoint(args.model)
        with running("radixserve", model, Path(), *flags) as url:
            started = time.perf_counter()
            gaps = gaps_beside_prompt(url, args.tokens)
            print(
                f"The prompt took {time.perf_counter() - started:.1f} s. "
                f"The stream's gaps: median {median(gaps):.3f} s, longest {max(gaps):.3f} s"
            )


if __name__ == "__main__":
    main()
