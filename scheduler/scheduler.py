"""The main loop's body: plan a step, run it, and hand out its tokens."""

from collections.abc import Callable
from time import perf_counter
from typing import Any

from radixserve.cache import BasePrefixCache
from radixserve.engine.step import StepResult, StepRunner, TierUsage
from radixserve.scheduler.batching import Batcher
from radixserve.scheduler.inspection import Inspector
from radixserve.scheduler.messages import (
    Abort,
    Command,
    Explain,
    Flush,
    Flushed,
    Generate,
    Inspect,
    Output,
    Reply,
)
from radixserve.scheduler.open_requests import OpenRequests
from radixserve.scheduler.options import Options
from radixserve.scheduler.pace import Pace
from radixserve.scheduler.planner import Planner
from radixserve.scheduler.recovery import Recovery
from radixserve.scheduler.request import ScheduledRequest
from radixserve.scheduler.stats import Stats

Submitted = tuple[list[ScheduledRequest], Any]  # a step's requests, and the engine's handle for it


class Scheduler:
    """Takes the front end's commands in `handle`, and must be given a `step` while it is `busy`.

    On a GPU steps overlap: the next step is planned and submitted before the previous one is collected.
    """

    def __init__(
        self,
        engine: StepRunner,
        cache: BasePrefixCache,
        options: Options,
        pace: Pace | None = None,
        tier_usage: Callable[[], dict[str, TierUsage]] = dict,
    ) -> None:
        self.engine, self.cache, self._pace = engine, cache, pace
        self._stats = Stats()
        self.planner = Planner(cache, options, engine.prefill_tokens, self._stats, pace)
        self.inspector = Inspector(cache, self._stats, tier_usage)
        self._requests = OpenRequests(self.planner, engine.grammars, self._stats)
        self._recovery = Recovery(self._requests, cache.drop_unshared)
        self._batcher = Batcher(cache)
        self._overlap = engine.asynchronous and not options.disable_overlap_schedule
        self._in_flight: Submitted | None = None

    @property
    def busy(self) -> bool:
        return bool(self._requests or self._in_flight or self.cache.transferring)

    def handle(self, command: Command) -> list[Reply]:
        match command:
            case Generate():
                return [*self._requests.open(command)]
            case Abort():
                return [*self._requests.abort(command)]
            case Flush():
                if flushed := not self._requests and self.cache.flush():
                    self.step()  # This takes the cache's orders to the engine, behind any step in flight.
                return [Flushed(command.id, flushed)]
            case Explain():
                self.inspector.explain(command)
            case Inspect():
                running = len(self.planner.running)
                return [self.inspector.snapshot(command, running, len(self._requests) - running)]
        return []

    def step(self) -> list[Output]:
        """Submit a step, and collect one: the same step, or with overlap the previous one."""
        outputs = self._requests.poll(idle=not (self._in_flight or self.cache.transferring))
        started = perf_counter()
        due = self._submit(self.planner.plan())
        if self._overlap:
            due, self._in_flight = self._in_flight, due
        if due:
            batch, pending = due
            result = self.engine.collect(pending)
            outputs += self._advance(batch, result)
            self._observe(batch, result, perf_counter() - started)
        return outputs

    def _submit(self, batch: list[ScheduledRequest]) -> Submitted | None:
        """A step with no tokens still carries orders to the engine, and brings back their results."""
        orders = self.cache.take_orders()
        if not (batch or orders or self.cache.transferring):
            return None
        batch, step = self._batcher.build(batch, orders)
        return batch, self.engine.submit(step)

    def _advance(self, batch: list[ScheduledRequest], result: StepResult) -> list[Output]:
        """Publish a finished step's prefixes, give each request its tokens, and retire those that end."""
        for order_result in result.order_results:
            self.cache.finish_order(*order_result)
        outputs = self._recovery.handle_nan(batch[index].request for index in sorted(result.not_finite))
        for index, (scheduled, tokens) in enumerate(zip(batch, result.tokens, strict=True)):
            request = scheduled.request
            if request.lease is scheduled.lease:
                self.planner.mark_computed(scheduled)
            elif request not in self._requests:  # It has ended since. A preempted request keeps its tokens.
                continue
            output = request.advance(scheduled, tokens, result.scores.get(index))
            if output and not (output.error and self._recovery.retry_grammar(request, output)):
                outputs.append(self._requests.finish(request, output) if output.finish else output)
        return outputs

    def _observe(self, batch: list[ScheduledRequest], result: StepResult, seconds: float) -> None:
        if self._pace:
            self._pace.observe(batch, seconds)
        self._stats.observe(batch, result.tokens, seconds)
        self._stats.log_if_due(len(self.planner.running), len(self.planner.queue), self.cache)
