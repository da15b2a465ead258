"""Puts a model, its cache and a scheduler together."""

import logging
from pathlib import Path

from radixserve.cache import (
    BasePrefixCache,
    ChunkCache,
    LMCRadixCache,
    MambaRadixCache,
    RadixCache,
    SWARadixCache,
)
from radixserve.engine.engine import Engine
from radixserve.engine.tiers.entry import BLOCK
from radixserve.scheduler.messages import Ready
from radixserve.scheduler.options import Options
from radixserve.scheduler.pace import Pace
from radixserve.scheduler.scheduler import Scheduler

log = logging.getLogger(__name__)


def make_cache(sizes: dict[str, int], window: int, chunked: bool, reuse: bool) -> BasePrefixCache:
    if not reuse:
        return ChunkCache(sizes, window, chunked)
    if "recurrent" in sizes:
        return MambaRadixCache(sizes)
    return SWARadixCache(sizes, window, chunked) if window else RadixCache(sizes)


def start_scheduler(model: str, folder: Path, options: Options) -> tuple[Scheduler, Ready]:
    engine = Engine(model, folder, options, options.prefill_tokens, options.max_running_requests)
    sizes = engine.pools.sizes
    cache = make_cache(sizes, engine.window, engine.chunked, not options.disable_radix_cache)
    if options.enable_lmcache and type(cache) is RadixCache:
        cache = LMCRadixCache(sizes)
    if options.tiered and isinstance(cache, RadixCache):
        cache.add_tier(BLOCK)
    log.info("%s, %s.", type(cache).__name__, cache.available_and_evictable_str())
    ready = Ready(
        engine.config.vocab,
        engine.context,
        engine.config.context,
        sizes["full"],
        sorted(engine.config.eos_ids),
        wants_boundaries=len(sizes) > 1 and not options.disable_radix_cache,
    )
    pace = None if options.chunked_prefill_size else Pace(engine.reach)
    return Scheduler(engine, cache, list(sizes), options, pace, engine.tier_usage), ready
