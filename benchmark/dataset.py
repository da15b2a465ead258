"""GSM8K's test set (Cobbe et al., 2021; MIT licence), and the prompts made from it."""

import argparse
import json
import urllib.request
from dataclasses import dataclass
from pathlib import Path

URL = "https://raw.githubusercontent.com/openai/grade-school-math/master/grade_school_math/data/test.jsonl"
DOWNLOAD = Path.home() / ".cache/radixserve/gsm8k-test.jsonl"


@dataclass(frozen=True)
class Problem:
    question: str
    answer: str

    @property
    def asked(self) -> str:
        return f"Question: {self.question}\nAnswer:"


def shots(problems: list[Problem]) -> str:
    return "".join(f"{problem.asked} {problem.answer}\n\n" for problem in problems)


def add_data_path(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--data-path", type=Path, help="GSM8K's test.jsonl (default: download it)")


def load_problems(path: Path | None) -> list[Problem]:
    try:
        if path is None and not DOWNLOAD.exists():
            with urllib.request.urlopen(URL, timeout=60) as response:
                content = response.read()
            DOWNLOAD.parent.mkdir(parents=True, exist_ok=True)
            DOWNLOAD.write_bytes(content)
        rows = [json.loads(line) for line in (path or DOWNLOAD).read_bytes().splitlines() if line.strip()]
        return [Problem(row["question"], row["answer"]) for row in rows]
    except (OSError, ValueError, KeyError) as error:
        raise SystemExit(f"Cannot read GSM8K from {path or URL}: {error!r}. Check --data-path.") from error
