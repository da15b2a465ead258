"""Puts a model, its cache and a scheduler together."""

import logging
from pathlib import Path

from radixserve.cache import ChunkCache, RadixCache
from radixserve.engine.engine import Engine
from radixserve.scheduler.messages import Ready
from radixserve.scheduler.options import Options
from radixserve.scheduler.scheduler import Scheduler

log = logging.getLogger(__name__)


def start_scheduler(model: str, folder: Path, options: Options) -> tuple[Scheduler, Ready]:
    engine = Engine(model, folder, options, options.prefill_tokens, options.max_running_requests)
    sizes = engine.pools.sizes
    cache = ChunkCache(sizes) if options.disable_radix_cache else RadixCache(sizes)
    log.info("%s, %s.", type(cache).__name__, cache.available_and_evictable_str())
    ready = Ready(
        engine.config.vocab,
        engine.context,
        engine.config.context,
        cache.room(),
        sorted(engine.config.eos_ids),
    )
    return Scheduler(engine, cache, list(sizes), options), ready
