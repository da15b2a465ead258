"""The engine's options. Each field is a flag, and a keyword of LLM."""

from dataclasses import dataclass, field, fields
from typing import Any

from radixserve.errors import LoadError


def option(default: Any, help: str, *, choices: tuple[str, ...] = (), most: float | None = None) -> Any:
    """A field. With `most`, it is a number above 0 and up to that."""
    return field(default=default, metadata={"help": help, "choices": choices, "most": most})


@dataclass(frozen=True, kw_only=True)
class EngineOptions:
    device: str = option("auto", "auto is CUDA where there is one", choices=("auto", "cpu", "cuda"))
    dtype: str = option(
        "auto", "of weights and cache; auto is bfloat16", choices=("auto", "bfloat16", "float32")
    )
    load_format: str = option(
        "auto", "dummy makes random weights, for timing", choices=("auto", "safetensors", "dummy")
    )
    context_length: int | None = option(None, "most tokens in a request (default: the model's)", most=2**24)
    mem_fraction_static: float | None = option(
        None, "share of free memory for weights and pool (default: the weights and half the rest)", most=1
    )
    max_total_tokens: int | None = option(None, "most slots in the pool", most=2**31 - 1)
    threads: int | None = option(None, "CPU compute threads (default: the usable cores)", most=1024)
    kernels: str = option(
        "auto",
        "CPU kernels; auto is the fastest that the processor runs",
        choices=("auto", "avx2", "avx512", "avx512_bf16", "neon", "reference"),
    )

    def __post_init__(self) -> None:
        for spec in fields(self):
            value, flag = getattr(self, spec.name), "--" + spec.name.replace("_", "-")
            choices, most = spec.metadata["choices"], spec.metadata["most"]
            if choices and value not in choices:
                raise LoadError(f"{flag} must be one of {', '.join(choices)}, not {value}.")
            if most and value is not None and not 0 < value <= most:
                raise LoadError(f"{flag} must be above 0 and at most {most:,}, not {value}.")
