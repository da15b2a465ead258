"""What the scheduler counts, for the log and for /metrics."""

import logging
from bisect import bisect_left
from collections import Counter
from time import monotonic

from radixserve.cache import BasePrefixCache
from radixserve.scheduler.messages import Histogram
from radixserve.scheduler.planner import Work
from radixserve.scheduler.request import Request

log = logging.getLogger(__name__)

INTERVAL = 5.0  # seconds of work between log lines
BOUNDS = [digit * 10**power / 1000 for power in range(6) for digit in (1, 2.5, 5)]  # seconds
COUNTS = "prompt_tokens", "computed_tokens", "output_tokens", "refused_pins"
LATENCIES = "queue", "first_token", "between_tokens", "request"
MEMORY = "device"  # the pools, as the top tier


class Stats:
    def __init__(self) -> None:
        self.counts = Counter(dict.fromkeys(COUNTS, 0))
        self.cached = Counter({MEMORY: 0})
        self.finished = Counter(dict.fromkeys(("stop", "length", "abort", "error"), 0))
        self.latencies = {name: Histogram([0] * (len(BOUNDS) + 1)) for name in LATENCIES}
        # Since the last line. Idle time is left out, so its rates are those under load.
        self._seconds = 0.0
        self._logged, self._logged_hits = self.counts.copy(), 0

    def count(self, works: int, prefills: list[Work], seconds: float) -> None:
        if not works:
            return
        self._seconds += seconds
        self.counts["output_tokens"] += works - len(prefills)
        self._observe("between_tokens", seconds, works - len(prefills))
        for work in prefills:
            request = work.request
            self.counts["output_tokens"] += work.samples and request.spec.max_tokens > 0
            self.counts["computed_tokens"] += max(min(work.end, request.prompt_length) - work.start, 0)
            if not request.counted:
                self._admit(request, seconds)
            if work.end == request.prompt_length:
                self._observe("first_token", monotonic() - request.arrived)

    def finish(self, request: Request, reason: str) -> None:
        self.finished[reason] += 1
        self.counts["refused_pins"] += request.refused_pins
        self._observe("request", monotonic() - request.arrived)

    def log_if_due(self, running: int, waiting: int, cache: BasePrefixCache) -> None:
        if self._seconds < INTERVAL:
            return
        new, hits = self.counts - self._logged, self.cached.total() - self._logged_hits
        log.info(
            "%d running, %d waiting; prefill %.0f tokens/s, output %.0f tokens/s; hit rate %.1f%%; %s",
            running,
            waiting,
            new["computed_tokens"] / self._seconds,
            new["output_tokens"] / self._seconds,
            100 * hits / max(hits + new["computed_tokens"], 1),
            cache.available_and_evictable_str(),
        )
        self._seconds, self._logged, self._logged_hits = 0, self.counts.copy(), self.cached.total()

    def _admit(self, request: Request, step_seconds: float) -> None:
        request.counted, (tier, loaded) = True, request.loaded
        self.counts["prompt_tokens"] += request.prompt_length
        self.cached[MEMORY] += (request.cached_tokens or 0) - loaded
        if loaded:
            self.cached[tier] += loaded
        self._observe("queue", max(monotonic() - step_seconds - request.arrived, 0))

    def _observe(self, name: str, seconds: float, times: int = 1) -> None:
        histogram = self.latencies[name]
        histogram.counts[bisect_left(BOUNDS, seconds)] += times
        histogram.seconds += seconds * times
