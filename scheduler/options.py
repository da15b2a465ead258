"""All options of a running model: the engine's and the scheduler's."""

from dataclasses import dataclass

from radixserve.engine.options import EngineOptions, option


@dataclass(frozen=True, kw_only=True)
class Options(EngineOptions):
    max_running_requests: int = option(256, "most requests in a step; the others wait", most=2**16)
    chunked_prefill_size: int = option(256, "most prompt tokens in a step", most=2**20)
    schedule_policy: str = option(
        "lpm",
        "longest cached prefix first, with ageing, or first come, first served",
        choices=("lpm", "fcfs"),
    )
    disable_radix_cache: bool = option(False, "reuse nothing between requests")
