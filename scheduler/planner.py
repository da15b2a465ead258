"""Decides which tokens a step computes. It needs requests and a cache, and no model.

There are no prefill and decode phases. Each step gives every decoding request its one token, shares a budget
of prompt tokens among the other running requests, and admits waiting requests with what is left.
"""

from radixserve.cache import RadixKey
from radixserve.cache.protocol import SchedulerCache
from radixserve.scheduler.admission import admissions
from radixserve.scheduler.options import Options
from radixserve.scheduler.pace import Pace
from radixserve.scheduler.queue import Queue
from radixserve.scheduler.request import Request, ScheduledRequest
from radixserve.scheduler.stats import Stats


class Planner:
    """Owns the waiting queue and the running requests."""

    def __init__(
        self, cache: SchedulerCache, options: Options, prefill_tokens: int, stats: Stats, pace: Pace | None
    ) -> None:
        self.queue = Queue(cache, options.schedule_policy)
        self.running: list[Request] = []  # in the order of admission
        self.steps = 0
        self._cache, self._stats, self._pace = cache, stats, pace
        self._prefill_tokens, self._max_running = prefill_tokens, options.max_running_requests

    def plan(self) -> list[ScheduledRequest]:
        self.steps += 1
        batch, others = self._schedule_decodes()
        budget, was_running = self._prefill_tokens, len(self.running)
        streams_wait = (others or self.queue) and any(each.request.spec.stream for each in batch)
        if pace := self._pace if streams_wait else None:
            pace.begin(batch)
        for request in others:
            budget -= self._schedule_request(request, batch, budget, pace)
        # A step that had to preempt a request admits none.
        if budget and self.queue and len(self.running) == was_running < self._max_running:
            for request in admissions(
                self.queue, self.running, self._cache, self._prefill_tokens, self._stats
            ):
                budget -= self._schedule_request(request, batch, budget, pace)
                if not budget or len(self.running) == self._max_running:
                    break
        return batch

    def mark_computed(self, scheduled: ScheduledRequest) -> None:
        """Note that a running request's step is done. Each chunk of a prompt is published at once."""
        scheduled.request.num_computed_tokens = scheduled.end
        if not (scheduled.decodes and scheduled.end % self._cache.publish_interval):
            self._publish(scheduled.request)

    def remove(self, request: Request, keep_work: bool = True) -> None:
        """Take out a waiting or running request. With `keep_work`, its tokens go into the cache."""
        if not request.lease:
            return self.queue.remove(request)
        if keep_work:
            # The tokens of a step in flight count as computed, since any step that reads them runs later.
            request.num_computed_tokens = request.num_scheduled_tokens
            self._publish(request)
        self._cache.release(request)
        self.running.remove(request)

    def _schedule_decodes(self) -> tuple[list[ScheduledRequest], list[Request]]:
        """Schedule the requests that only need a slot for their latest sample, and return the others too.

        Most work is of this kind, and one call to the cache for each would take longer than a GPU's step.
        """
        batch, others = [], []
        for request in self.running:
            start, end, lease = request.num_scheduled_tokens, request.num_expected_tokens, request.lease
            if lease and request.prompt_length <= start == lease.length == end - 1 < request.max_computed:
                batch.append(ScheduledRequest(request, lease, start, end, True))
            else:
                others.append(request)
        if batch and not self._cache.allocate_next([each.lease for each in batch]):
            return [], self.running.copy()
        for each in batch:
            each.request.num_scheduled_tokens = each.end
            each.request.num_expected_tokens += 1
        return batch, others

    def _schedule_request(
        self, request: Request, batch: list[ScheduledRequest], budget: int, pace: Pace | None
    ) -> int:
        """Add the request's next tokens to the batch. Returns how much of the prefill budget that used."""
        decoding = request.decoding
        count = 1 if decoding else min(request.num_pending_tokens, budget)
        if not (count and request.lease):
            return 0
        used = 0 if decoding else count
        if pace and used and (count := pace.take(count, request.num_scheduled_tokens)) < used:
            used = budget  # The step has no time for any more.
        if not count:
            return used
        while not self._cache.allocate(request, request.num_scheduled_tokens + count):
            if self._preempt_newest(batch) is request:
                return 0
        batch.append(self._schedule(request, count, decoding))
        return used

    def _schedule(self, request: Request, count: int, decodes: bool) -> ScheduledRequest:
        assert request.lease
        spec, start, end = request.spec, request.num_scheduled_tokens, request.num_scheduled_tokens + count
        scoring = range(max(start, request.unscored.start), min(end, request.unscored.stop))
        samples = end == request.num_expected_tokens
        scheduled = ScheduledRequest(request, request.lease, start, end, decodes, samples, scoring)
        if not decodes:
            # The last token is always computed, so a prompt that is sent again resumes just before it.
            returns = [*spec.boundaries, spec.score_from, request.prompt_length - 1]
            key, branches = RadixKey(request.tokens, spec.namespace), self.queue.branches(request)
            scheduled.saves = self._cache.mark(request, key, range(start, end), returns, branches, spec.pins)
        request.num_scheduled_tokens = end
        request.num_expected_tokens += samples
        return scheduled

    def _preempt_newest(self, batch: list[ScheduledRequest]) -> Request:
        """Send the newest running request back to the queue. Its work stays in the cache until evicted."""
        victim = self.running[-1]
        for scheduled in [each for each in batch if each.request is victim]:
            batch.remove(scheduled)
            victim.num_scheduled_tokens = scheduled.start
        self.remove(victim)
        self.queue.put_back(victim)
        return victim

    def _publish(self, request: Request) -> None:
        published = request.num_computed_tokens
        self._cache.publish(request, request.key(published))
        while request.pins and request.pins[-1][0] <= published:
            length, seconds = request.pins.pop()
            # If the pin's position has no cached state or window, pin the end of the cache hit instead.
            if length < request.num_resumed_tokens and self._cache.probe(request.key(length)) < length:
                length = request.num_resumed_tokens
            self._stats.counts["refused_pins"] += not self._cache.pin(request.key(length), seconds)
