"""The main loop's body."""

import logging
from collections.abc import Callable, Sequence
from time import perf_counter
from typing import Any, Protocol

from radixserve.cache import BasePrefixCache
from radixserve.engine.grammars import Grammars
from radixserve.engine.step import SPOILED, Step, StepResult, TierUsage
from radixserve.scheduler.batching import Batcher
from radixserve.scheduler.compiling import Compiling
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
from radixserve.scheduler.options import Options
from radixserve.scheduler.pace import Pace
from radixserve.scheduler.planner import Budget, Work, forget, plan_batch, publish, retire
from radixserve.scheduler.queue import Queue
from radixserve.scheduler.request import Request, failure
from radixserve.scheduler.stats import Stats

log = logging.getLogger(__name__)

NOT_FINITE = "The model's logits were NaN or infinite. Its weights may be damaged, or its numbers overflow."


class StepRunner(Protocol):
    asynchronous: bool  # whether submit returns before the step is done
    prefill_tokens: int
    grammars: Grammars

    def submit(self, step: Step) -> Any: ...
    def collect(self, pending: Any) -> StepResult: ...


Submitted = tuple[list[Work], Any]


class Scheduler:
    def __init__(
        self,
        engine: StepRunner,
        cache: BasePrefixCache,
        pools: Sequence[str],
        options: Options,
        pace: Pace | None = None,
        tiers: Callable[[], dict[str, TierUsage]] = dict,
    ) -> None:
        self.engine, self.cache = engine, cache
        self.queue = Queue(options.schedule_policy)
        self.running: list[Request] = []  # in order of admission
        self._compiling = Compiling()
        self._batcher = Batcher(cache, pools)
        self._budget = Budget(engine.prefill_tokens, options.max_running_requests, pace)
        self._overlap = engine.asynchronous and not options.disable_overlap_schedule
        self._in_flight: Submitted | None = None
        self._requests: dict[int, Request] = {}
        self._steps = 0
        self._stats = Stats()
        self.inspector = Inspector(cache, self._stats, tiers)

    @property
    def busy(self) -> bool:
        return bool(self._requests or self._in_flight or self.cache.transferring)

    def handle(self, command: Command) -> list[Reply]:
        match command:
            case Generate():
                try:
                    self._add(Request(command, self._steps))
                except Exception as error:
                    self._requests.pop(command.id, None)
                    return [failure(command.id, error)]
            case Abort() if command.id in self._requests:
                self._remove(request := self._requests[command.id])
                self._stats.finish(request, "abort")
                return [request.report("abort")] if command.report else []
            case Flush():
                return [Flushed(command.id, not self._requests and self.cache.flush())]
            case Explain():
                self.inspector.explain(command)
            case Inspect():
                running = len(self.running)
                return [self.inspector.snapshot(command, running, len(self._requests) - running)]
        return []

    def step(self) -> list[Output]:
        """Start a step and confirm one: the same, or with overlap the one before."""
        failed = self._queue_compiled() if self._compiling else []
        started = perf_counter()
        landing = self._submit()
        if self._overlap:
            landing, self._in_flight = self._in_flight, landing
        if not landing:
            return failed
        works, pending = landing
        outputs = self._advance(works, self.engine.collect(pending))
        seconds = perf_counter() - started
        prefills = [work for work in works if not work.decodes]
        if prefills and (pace := self._budget.pace):
            tokens = len(works) + sum(work.end - work.start - 1 for work in prefills)
            positions = sum((work.end - work.start) * (work.start + work.end) for work in works) / 2
            pace.learn(pace.effort(tokens, positions), seconds)
        self._stats.count(len(works), prefills, seconds)
        self._stats.log_if_due(len(self.running), len(self.queue), self.cache)
        return failed + outputs

    def _add(self, request: Request) -> None:
        spec = request.spec
        self._requests[spec.id] = request
        if spec.grammar is None:
            self.queue.add(request)
        else:
            future = self.engine.grammars.compile(spec.grammar, spec.id, shared=not request.restarted)
            self._compiling.add(request, future)

    def _queue_compiled(self) -> list[Output]:
        """Returns the ends of those whose grammar does not compile."""
        if len(self._compiling) == len(self._requests) and not (self._in_flight or self.cache.transferring):
            self._compiling.nap()
        failed = []
        for request, future in self._compiling.done():
            try:
                request.follow(future.result().deep_copy(), self.engine.grammars.eos_ids)
            except Exception as error:
                refusal = future.exception() and request.fail(f"The grammar does not compile: {error}")
                failed.append(refusal or failure(request.spec.id, error))
                self._remove(request)
                self._stats.finish(request, "error")
            else:
                self._compiling.remove(request)
                request.arrival = self._steps
                self.queue.add(request)
        return failed

    def _submit(self) -> Submitted | None:
        self._steps += 1
        works = plan_batch(self.queue, self.running, self.cache, self._budget)
        orders = self.cache.take_orders()
        if not (works or orders or self.cache.transferring):
            return None
        return works, self.engine.submit(self._batcher.build(works, orders))

    def _advance(self, works: list[Work], result: StepResult) -> list[Output]:
        """Confirm a step: publish its prefixes, hand out its tokens, and retire what has finished."""
        for order in result.finished_orders:
            self.cache.finish_order(order)
        for answer in result.answers:
            self.cache.finish_order(*answer)
        tokens, scores, interval = result.tokens, result.scores, self.cache.publish_interval
        outputs = self._fail_spoiled(works, tokens) if SPOILED in tokens else []
        for work in works:
            request, row = work.request, work.row
            if request.lease is work.lease:
                request.confirmed = work.end
                if not (work.decodes and work.end % interval):
                    publish(request, self.cache)
            elif self._requests.get(request.spec.id) is not request:  # ended, and not just preempted
                continue
            if work.scoring:
                request.score_prompt([scores[i] for i in range(row - len(work.scoring), row)])
            if work.samples and (output := request.append(tokens[row], scores.get(row))):
                if output.finish:
                    self._remove(request)
                    # A grammar's error may be a sharer's: see Grammars.
                    if output.error and not (output.fault or request.restarted):
                        self._add(request.restart())
                        continue
                    self._stats.finish(request, "error" if output.error else output.finish)
                outputs.append(output)
        return outputs

    def _fail_spoiled(self, works: list[Work], tokens: list[int]) -> list[Output]:
        """NaN may have come with a prefix that another request computed, so each gets one try on its own."""
        failed = []
        for work in works:
            request = work.request
            if SPOILED not in tokens[work.row - len(work.scoring) : work.row + work.samples]:
                continue
            if self._requests.get(request.spec.id) is request:
                self._remove(request, sound=False)
                if request.isolated:
                    log.warning("A request's logits were not finite, even without the cache. It has failed.")
                    failed.append(Output(request.spec.id, finish="stop", error=NOT_FINITE, fault=True))
                    self._stats.finish(request, "error")
                else:
                    log.warning("A request's logits were not finite. Its prefix is computed again.")
                    self._add(request.isolate())
            forget(request, self.cache)
        return failed

    def _remove(self, request: Request, sound: bool = True) -> None:
        del self._requests[request.spec.id]
        if request.lease and not sound:
            self.cache.release(request)
            self.running.remove(request)
        elif request.lease:
            retire(request, self.running, self.cache)
        elif request in self._compiling:
            self._compiling.remove(request)
        else:
            self.queue.remove(request)
