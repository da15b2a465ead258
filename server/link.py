"""The front end's side of the scheduler, which outlasts any one scheduler process."""

import asyncio
import logging
from collections.abc import AsyncGenerator, Callable, Sequence
from time import monotonic
from typing import TYPE_CHECKING, Any, TypeVar

from radixserve.errors import LoadError
from radixserve.scheduler.messages import Command, Output, Ready
from radixserve.server.child import POLL_MS, Child
from radixserve.server.ledger import Inbox, Ledger
from radixserve.server.options import ServerOptions
from radixserve.server.text.completion import Completion

if TYPE_CHECKING:  # It imports transformers, which must wait until the scheduler process has started.
    from radixserve.server.text.generation import Generation

log = logging.getLogger(__name__)

MAX_OPEN_TOKENS = 2**25  # the weight of all open requests
MANY_SCORES = 512
STEADY_SECONDS = 600  # A scheduler that has served so long ends a row of restarts.
RELOAD_FACTOR = 3  # A restart may take so many times the first load, or else the watchdog's timeout.

R = TypeVar("R")


class SchedulerGone(Exception):
    """There is no scheduler to answer, for now or for good."""


class Overloaded(Exception):
    """There is no room for a request now."""


async def with_scores(count: int, work: Callable[..., R], *arguments: Any) -> R:
    """Work on many tokens' log-probabilities takes seconds, so it goes to a thread."""
    return await asyncio.to_thread(work, *arguments) if count > MANY_SCORES else work(*arguments)


def _advance(unfinished: dict[int, "Generation"], outputs: list[Output]) -> tuple[list[Completion], set[int]]:
    """The new parts, and the requests that they end."""
    parts, ended = [], set()
    for output in outputs:
        if output.id in unfinished and output.id not in ended:
            parts.append(part := unfinished[output.id].advance(output))
            if part.finish_reason:
                ended.add(output.id)
    return parts, ended


class SchedulerLink:
    def __init__(self, start: Callable[[], Child], options: ServerOptions) -> None:
        self._start, self._options = start, options
        self._child, self._began = start(), monotonic()
        self._reload_seconds = options.watchdog_timeout
        self._ledger = Ledger()
        self._questions: dict[int, Inbox] = {}
        self._pool_slots = 0  # of the scheduler, while there is one
        self._down: str | None = None  # why there is no scheduler
        self._closed = False  # whether that is for good
        self._in_a_row = self.restarts = 0

    @property
    def trouble(self) -> str | None:
        return self._down or self._child.trouble

    @property
    def open_requests(self) -> int:
        return len(self._ledger.tickets)

    def check_health(self) -> None:
        if trouble := self.trouble:
            raise SchedulerGone(trouble)

    def check_room(self) -> None:
        """If there is any, a request gets in with all of its answers, or a large one never could."""
        queue = self._options.max_queued_requests
        if self.open_requests >= self._options.max_running_requests + queue:
            raise Overloaded(f"The queue is full (--max-queued-requests is {queue:,}). Try again shortly.")
        if self._ledger.weight >= MAX_OPEN_TOKENS:
            raise Overloaded(f"Open requests hold over {MAX_OPEN_TOKENS:,} tokens. Try again shortly.")

    def wait_until_ready(self) -> Ready:
        while not (ready := self._child.loaded(POLL_MS)):
            pass
        self._reload_seconds = max(self._reload_seconds, RELOAD_FACTOR * (monotonic() - self._began))
        self._pool_slots = ready.pool_slots
        return ready

    async def deliver(self) -> None:
        """Hand replies to whoever waits for them, and replace a lost scheduler. Raises once it may not."""
        while True:
            since = monotonic()
            while not (cause := self._child.verdict()):
                # All that has come is handed out before any reader runs, or their backlog would wait here.
                for reply in await self._child.receive():
                    if isinstance(reply, Output):
                        self._ledger.record(reply)
                    elif inbox := self._questions.get(reply.id):
                        inbox.put(reply)
                self._send()
                await asyncio.sleep(0)
            if monotonic() - since > STEADY_SECONDS:
                self._in_a_row = 0
            if blamed := self._ledger.crashed():
                log.warning("A request has brought the scheduler down %d times, and has failed.", blamed)
                self._in_a_row = max(self._in_a_row - blamed + 1, 0)  # Those count as one.
            while cause:
                cause = await self._restart(cause)

    def close(self, reason: str) -> None:
        """Fail every request, now and from now on."""
        self._down, self._closed = reason, True
        for inbox in (*self._questions.values(), *(each.inbox for each in self._ledger.tickets.values())):
            inbox.fail(SchedulerGone(reason))

    def end(self) -> None:
        self._child.end()

    async def generate(self, generations: Sequence["Generation"]) -> AsyncGenerator[list[Completion]]:
        """No parts once the requests are in, and then the parts of all answers, as they come.

        Closing this early aborts what is unfinished.
        """
        if self._closed:
            raise SchedulerGone(self._down)
        self.check_room()
        unfinished, inbox = {generation.request.id: generation for generation in generations}, Inbox()
        try:
            self._ledger.open([generation.request for generation in generations], inbox)
            self._send()
            yield []
            while unfinished:
                outputs = [reply for reply in await inbox.take() if isinstance(reply, Output)]
                scores = sum(len(output.scores) + len(output.prompt_scores) for output in outputs)
                parts, ended = await with_scores(scores, _advance, unfinished, outputs)
                for request_id in ended:
                    del unfinished[request_id]
                    self._ledger.close(request_id)
                self._ledger.unpause(inbox)
                self._send()
                yield parts
        finally:
            for request_id in unfinished:
                self._ledger.close(request_id)
            self._ledger.unpause(inbox)
            self._send()

    def cut_short(self, request_ids: Sequence[int]) -> None:
        """End those that are still running. Their readers get what there is."""
        for request_id in request_ids:
            self._ledger.cut_short(request_id)
        self._send()

    async def ask(self, command: Command, kind: type[R]) -> R:
        self.check_health()
        inbox = self._questions[command.id] = Inbox()
        try:
            self._child.send([command])
            (reply,) = await inbox.take()
        finally:
            del self._questions[command.id]
        assert isinstance(reply, kind)
        return reply

    def _send(self) -> None:
        if self._ledger.has_news and self._pool_slots:
            self._child.send(self._ledger.outgoing(self._pool_slots))

    async def _restart(self, cause: str) -> str | None:
        """Returns what went wrong with the new one."""
        self._child.kill()
        self._pool_slots = 0
        if self._closed or self._in_a_row >= (most := self._options.max_restarts):
            spent = f" It was restarted {most} times in a row (--max-restarts)." * (self._in_a_row > 0)
            self.close(cause + spent)
            raise SchedulerGone(cause + spent)
        self._in_a_row += 1
        self.restarts += 1
        self._down = f"{cause} Another is starting."
        log.warning("%s (restart %d of %d)", self._down, self._in_a_row, most)
        for inbox in self._questions.values():
            inbox.fail(SchedulerGone(self._down))
        await asyncio.to_thread(self._child.wait)  # Its successor needs the memory.
        try:
            self._child, self._began = self._start(), monotonic()
            while not (ready := self._child.loaded(0)):
                if monotonic() - self._began > self._reload_seconds:
                    return f"Loading the model again took over {self._reload_seconds:.0f} seconds."
                await asyncio.sleep(POLL_MS / 1000)
        except (LoadError, OSError) as error:
            return str(error)
        log.info("The scheduler is back, and %d requests go on.", self.open_requests)
        if not self._closed:
            self._down, self._pool_slots = None, ready.pool_slots
            self._send()
        return None
