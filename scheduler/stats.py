"""The periodic log line."""

import logging

from radixserve.cache import BasePrefixCache
from radixserve.scheduler.planner import Work

log = logging.getLogger(__name__)

INTERVAL = 5.0  # seconds of work


class Stats:
    """Counts work since the last line. Idle time is left out, so the rates are those under load."""

    def __init__(self) -> None:
        self._reset()

    def _reset(self) -> None:
        self._seconds = 0.0
        self._computed = self._cached = self._sampled = 0

    def count(self, works: int, prefills: list[Work], seconds: float) -> None:
        self._seconds += seconds
        self._sampled += works - len(prefills)
        for work in prefills:
            self._sampled += work.samples
            self._computed += max(min(work.end, work.request.prompt_length) - work.start, 0)
            if work.start == work.request.cached_tokens:
                self._cached += work.start

    def log_if_due(self, running: int, waiting: int, cache: BasePrefixCache) -> None:
        if self._seconds < INTERVAL:
            return
        log.info(
            "%d running, %d waiting; prefill %.0f tokens/s, output %.0f tokens/s; hit rate %.1f%%; %s",
            running,
            waiting,
            self._computed / self._seconds,
            self._sampled / self._seconds,
            100 * self._cached / max(self._cached + self._computed, 1),
            cache.available_and_evictable_str(),
        )
        self._reset()
