"""The main loop's body."""

import time
from collections.abc import Sequence
from typing import Any, Protocol

from radixserve.cache import BasePrefixCache
from radixserve.engine.step import Step, StepResult
from radixserve.scheduler.batching import build_step
from radixserve.scheduler.messages import Abort, Command, Flush, Flushed, Generate, Output, Reply
from radixserve.scheduler.options import Options
from radixserve.scheduler.planner import Budget, Work, plan_batch, publish, retire
from radixserve.scheduler.queue import Queue
from radixserve.scheduler.request import Request
from radixserve.scheduler.stats import Stats


class StepRunner(Protocol):
    def submit(self, step: Step) -> Any: ...
    def collect(self, pending: Any) -> StepResult: ...


class Scheduler:
    def __init__(
        self, engine: StepRunner, cache: BasePrefixCache, pools: Sequence[str], options: Options
    ) -> None:
        self.engine, self.cache = engine, cache
        self.queue = Queue(options.schedule_policy)
        self.running: list[Request] = []  # in order of admission
        self._pools = pools
        self._budget = Budget(options.prefill_tokens, options.max_running_requests)
        self._requests: dict[int, Request] = {}
        self._steps = 0
        self._stats = Stats()

    @property
    def busy(self) -> bool:
        return bool(self._requests)

    def handle(self, command: Command) -> list[Reply]:
        match command:
            case Generate():
                self._requests[command.id] = request = Request(command, self._steps)
                self.queue.add(request)
            case Abort() if command.id in self._requests:
                self._remove(self._requests[command.id])
            case Flush():
                return [Flushed(command.id, not self.busy and self.cache.flush())]
        return []

    def step(self) -> list[Output]:
        started = time.perf_counter()
        works, pending = self.submit()
        outputs = self.advance(works, self.engine.collect(pending))
        self._stats.count(works, started)
        self._stats.log_if_due(len(self.running), len(self.queue), self.cache)
        return outputs

    def submit(self) -> tuple[list[Work], Any]:
        """Plan a step and start it. This may come one step ahead of `advance`."""
        self._steps += 1
        works = plan_batch(self.queue, self.running, self.cache, self._budget)
        return works, self.engine.submit(build_step(works, self._pools, self.cache.take_orders()))

    def advance(self, works: list[Work], result: StepResult) -> list[Output]:
        """Confirm a step: publish its prefixes, hand out its tokens, and retire what has finished."""
        for order in result.finished_orders:
            self.cache.finish_order(order)
        outputs, row = [], 0
        for request, lease, start, end, scoring, samples in works:
            first, row = row, row + len(scoring) + samples
            if request.lease is not lease:
                continue
            request.confirmed = end
            if start < len(request.spec.prompt) or end - start > 1:
                publish(request, self.cache)
            if scoring:
                request.score_prompt([result.scores[first + i] for i in range(len(scoring))])
            if samples and (output := request.append(result.tokens[row - 1], result.scores.get(row - 1))):
                outputs.append(output)
                if output.finish:
                    self._remove(request)
        return outputs

    def _remove(self, request: Request) -> None:
        del self._requests[request.spec.id]
        if request.lease:
            retire(request, self.running, self.cache)
        else:
            self.queue.remove(request)
