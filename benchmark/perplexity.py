"""What --quantization int8 costs in perplexity, on GSM8K's questions and answers."""

import argparse
import math
from statistics import fmean

from benchmark.dataset import add_data_path, load_problems, shots
from radixserve import LLM, SamplingParams


def perplexity(model: str, texts: list[str], quantization: str) -> float:
    llm = LLM(model, quantization=quantization)
    answers = llm.generate(texts, SamplingParams(max_tokens=0, logprobs=0, echo=True))
    return math.exp(-fmean(entry.logprob for answer in answers for entry in answer.logprobs[1:]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_data_path(parser)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub id or a folder")
    parser.add_argument("--num-questions", type=int, default=200)
    args = parser.parse_args()
    texts = [shots([problem]) for problem in load_problems(args.data_path)[: args.num_questions]]
    plain, rounded = (perplexity(args.model, texts, each) for each in ("auto", "int8"))
    print(f"Perplexity: {plain:.4f} in 16 bits, {rounded:.4f} in 8 ({rounded / plain - 1:+.2%})")


if __name__ == "__main__":
    main()
