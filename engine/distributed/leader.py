"""Rank 0: an engine that sends each step to its followers before it runs its own share."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from radixserve.engine.distributed.crew import Crew
from radixserve.engine.distributed.group import Group
from radixserve.engine.distributed.link import Message
from radixserve.engine.distributed.peers import Peers, Task
from radixserve.engine.distributed.wire import Wire
from radixserve.engine.engine import Engine, Pending
from radixserve.engine.options import EngineOptions
from radixserve.engine.step import Step, StepResult
from radixserve.errors import LoadError
from radixserve.models.decoder import check_divides
from radixserve.models.description import ModelConfig
from radixserve.ops.base import Ops

BLAME_SECONDS = 0.5  # A collective may fail a moment before the link shows which rank was lost.


class Leader(Peers):
    """Starts followers when first needed. They end with it, and once one is lost, any use is a LoadError."""

    rank = 0

    def __init__(self) -> None:
        self._crew = Crew()
        self.close = weakref.finalize(self, self._crew.close, "The ranks have been closed.")

    def when_lost(self, tell: Callable[[str], None]) -> None:
        """`tell` gets the cause, on another thread, even while this one is idle or inside a collective."""
        crew = self._crew
        crew.on_loss.insert(0, lambda: tell(crew.loss))
        if crew.loss:
            tell(crew.loss)

    def join(self, task: Task, ops: Ops, config: ModelConfig) -> Group:
        if task.options.node_rank:
            raise LoadError("Only node 0 has a scheduler. Start the others with `radixserve serve`.")
        check_divides(config, task.options.tp_size)
        if first := not self._crew.links:
            self._crew.gather(task.options)
        self.send(Message({"task": task.facts()}))
        group = super().join(task, ops, config)
        if first:
            self._crew.on_loss.append(group.abort)
        return group

    def exchange(self, mine: dict[str, Any]) -> list[dict[str, Any]]:
        everyones = [mine]
        for rank, link in enumerate(self._crew.links, 1):
            if "error" in (facts := link.receive().facts):
                raise LoadError(f"Rank {rank}: {facts['error']}")
            everyones.append(facts["mine"])
        self.send(Message({"all": everyones}))
        return everyones

    def send(self, message: Message) -> None:
        data = bytes(message)
        for link in self._crew.links:
            link.send(data)

    @contextmanager
    def in_step(self) -> Iterator[None]:
        """After any error the ranks may be at different collectives, so it ends them."""
        crew = self._crew
        try:
            if not crew.loss:
                yield
        except BaseException as error:
            if isinstance(error, Exception) and crew.links and crew.lost.wait(BLAME_SECONDS):
                raise LoadError(crew.loss) from error
            crew.close(f"The ranks were ended by an error in rank 0: {error!r}")
            raise
        if crew.loss:  # An aborted collective returns as if it had been done.
            raise LoadError(crew.loss)

    def _hosts(self) -> tuple[str, str]:
        return self._crew.links[0].here, self._crew.links[0].here


class LeadingEngine(Engine):
    def __init__(
        self,
        model: str,
        folder: Path,
        options: EngineOptions,
        prefill_tokens: int | None,
        sequences: int,
        leader: Leader,
    ) -> None:
        self._leader, self._wire = leader, Wire()
        with leader.in_step():
            super().__init__(model, folder, options, prefill_tokens, sequences, leader)

    def submit(self, step: Step) -> Pending:
        with self._leader.in_step():
            self._leader.send(self._wire.pack(step))
            return super().submit(step)

    def collect(self, pending: Pending) -> StepResult:
        with self._leader.in_step():
            return super().collect(pending)
