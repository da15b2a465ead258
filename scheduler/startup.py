"""Puts a model, its cache and a scheduler together."""

import logging
import os
import sys
from pathlib import Path

from radixserve.cache import (
    BasePrefixCache,
    ChunkCache,
    LMCRadixCache,
    MambaRadixCache,
    RadixCache,
    SWARadixCache,
)
from radixserve.engine.distributed.leader import Leader, LeadingEngine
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


def _crash(cause: str) -> None:
    print(f"radixserve: {cause}", file=sys.stderr, flush=True)
    os._exit(1)


def _start_engine(model: str, folder: Path, options: Options, leader: Leader | None) -> Engine:
    task = model, folder, options, options.prefill_tokens, options.max_running_requests
    if options.tp_size == 1:
        return Engine(*task)
    if leader:
        return LeadingEngine(*task, leader)
    engine = LeadingEngine(*task, leader := Leader())
    leader.when_lost(_crash)
    return engine


def start_scheduler(
    model: str, folder: Path, options: Options, leader: Leader | None = None
) -> tuple[Scheduler, Ready]:
    """A lost rank ends this process, unless the caller brings a `leader`. Then steps raise LoadError."""
    engine = _start_engine(model, folder, options, leader)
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
