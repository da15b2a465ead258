"""A rank other than 0. It has no scheduler, cache or sampler, and only runs the steps that it is sent."""

import contextlib
import gc
import os
import socket
import sys
import threading
import time
import traceback
from typing import Any, NoReturn

import torch

from radixserve.engine.distributed.link import SILENCE_SECONDS, Link, Message, wait_for_hang_up
from radixserve.engine.distributed.peers import Peers, Task
from radixserve.engine.distributed.processes import POLL_SECONDS, REFUSED
from radixserve.engine.distributed.wire import Wire
from radixserve.engine.runner import Runner, memory_errors
from radixserve.errors import LoadError
from radixserve.models.config import load_config

BLAME_SECONDS = 1  # If rank 0 hangs up this soon after an error here, the cause lies with another rank.


def _dial(rank: int, address: tuple[str, int]) -> Link:
    """Rank 0 may start later, or be starting again."""
    complaint = ""
    while True:
        try:
            connection = socket.create_connection(address, SILENCE_SECONDS)
            connection.settimeout(None)
            return Link(connection)
        except OSError as error:
            if not isinstance(error, ConnectionRefusedError) and complaint != str(error):
                complaint = str(error)
                print(f"radixserve: Rank {rank} cannot reach {address[0]} yet: {error}", file=sys.stderr)
            time.sleep(POLL_SECONDS)


class Follower(Peers):
    def __init__(self, rank: int, address: list[Any], greeting: dict[str, Any], own: dict[str, Any] | None):
        self.rank, self._own, self._status = rank, own, 0
        self._link = _dial(rank, (address[0], address[1]))
        self._greeting = Message({"rank": rank, "greeting": greeting})

    def run(self) -> NoReturn:
        """Until rank 0 hangs up. A thread watches for that, since this one may be inside a collective."""
        try:
            self._link.send(self._greeting)
            message = self._link.receive()
            if refusal := message.facts.get("refusal"):
                self._give_up(refusal)
            threading.Thread(target=self._exit_with_leader, daemon=True).start()
            while True:
                message = self._follow(self._load(message.facts["task"]))
        except (ConnectionError, TimeoutError):
            os._exit(0)
        except Exception as error:
            time.sleep(BLAME_SECONDS)
            told = error if isinstance(error, LoadError) else traceback.format_exc()
            print(f"radixserve: Rank {self.rank}: {told}", file=sys.stderr, flush=True)
            os._exit(1)

    def exchange(self, mine: dict[str, Any]) -> list[dict[str, Any]]:
        self._link.send(Message({"mine": mine}))
        return list(self._link.receive().facts["all"])

    def _hosts(self) -> tuple[str, str]:
        return self._link.here, self._link.socket.getpeername()[0]

    def _load(self, facts: dict[str, Any]) -> Runner:
        if own := self._own:
            options = facts["options"] | {"threads": own["threads"]}
            facts |= {"model": own["model"], "folder": own["folder"], "options": options}
        try:
            task = Task.from_facts(facts)
            return Runner(task, load_config(task.folder), self)
        except LoadError as error:
            time.sleep(BLAME_SECONDS)
            self._give_up(str(error))

    @memory_errors()
    def _follow(self, runner: Runner) -> Message:
        """Mirrors Engine.submit, collective for collective. Returns the first message that is not a step."""
        gc.freeze()  # or each full collection would hold up all ranks, to walk torch's objects
        wire, ops, outputs = Wire(), runner.ops, 0
        while "task" not in (message := self._link.receive()).facts:
            batch, copies = wire.unpack(message)
            for copy in copies:
                runner.pools.copy_states(copy.source, copy.target)
            if len(batch.token_ids):
                unknown = batch.token_ids.min() < 0
                sampled = torch.empty(outputs, dtype=torch.int32, device=ops.device) if unknown else None
                hidden, outputs = runner.forward(batch, sampled), len(batch.outputs)
                for first in range(0, outputs, ops.logit_rows):
                    runner.logits(hidden[first : first + ops.logit_rows])
        return message

    def _give_up(self, reason: str) -> NoReturn:
        """Rank 0 tells its user, and a node of our own is told here."""
        self._status = REFUSED
        if self._own:
            print(f"radixserve: Rank {self.rank}: {reason}", file=sys.stderr, flush=True)
        with contextlib.suppress(OSError):
            self._link.send(Message({"error": reason}))
        self._exit_with_leader()

    def _exit_with_leader(self) -> NoReturn:
        wait_for_hang_up([self._link])
        os._exit(self._status)
