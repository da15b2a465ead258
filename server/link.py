"""The front end's side of the scheduler process."""

import asyncio
import contextlib
import os
import sys
import tempfile
from collections.abc import AsyncGenerator, Iterator, Sequence
from pathlib import Path
from subprocess import PIPE, Popen, TimeoutExpired
from typing import TYPE_CHECKING, TypeVar

import zmq
import zmq.asyncio
from msgspec import json, msgpack

from radixserve.errors import LoadError, load_errors
from radixserve.scheduler.messages import Abort, Command, Failed, Output, Ready, Reply
from radixserve.scheduler.options import Options
from radixserve.scheduler.process import WRITE_SECONDS, Launch, open_socket
from radixserve.server.text.completion import Completion

if TYPE_CHECKING:  # It imports transformers, which must wait until the scheduler process has started.
    from radixserve.server.text.generation import Generation

EXIT_POLL_MS = 200
BACKLOG_STEPS = 64

R = TypeVar("R")


class SchedulerGone(Exception):
    """The scheduler process has ended, or is about to."""


class Inbox:
    """Replies that wait for one reader. It takes all at once, so that one that falls behind catches up."""

    def __init__(self) -> None:
        self._replies: list[Reply] = []
        self._error: SchedulerGone | None = None
        self._filled = asyncio.Event()

    def put(self, reply: Reply) -> None:
        if not self._error:
            self._replies.append(reply)
            self._filled.set()

    def fail(self, error: SchedulerGone) -> None:
        self._error = error
        self._filled.set()

    async def take(self) -> list[Reply]:
        await self._filled.wait()
        if not self._error:
            self._filled.clear()
        elif not self._replies:
            raise SchedulerGone(*self._error.args)
        replies, self._replies = self._replies, []
        return replies


class SchedulerLink:
    def __init__(self, process: Popen[bytes], socket: zmq.Socket[bytes]) -> None:
        self._process, self._loading_socket = process, socket
        # Once the loop runs, all traffic must pass through this, or a send can swallow a wake-up.
        self._socket = zmq.asyncio.Socket.from_socket(socket)
        self._inboxes: dict[int, Inbox] = {}

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def wait_until_ready(self) -> Ready:
        while not self._loading_socket.poll(EXIT_POLL_MS):
            if not self.alive:
                raise LoadError(f"{self._gone()} It was still loading the model.")
        message: Ready | Failed = msgpack.Decoder(Ready | Failed).decode(self._loading_socket.recv())
        if isinstance(message, Failed):
            raise LoadError(message.message)
        return message

    async def deliver(self) -> None:
        """Hand replies to whoever waits for them. When the scheduler ends, tell them all, and raise."""
        decoder: msgpack.Decoder[list[Reply]] = msgpack.Decoder(list[Reply])
        while self.alive:
            await self._socket.poll(EXIT_POLL_MS)
            # All that has come is handed out before any reader runs, or their backlog would wait here.
            for _ in range(BACKLOG_STEPS):
                try:
                    message = await self._socket.recv(zmq.DONTWAIT)
                except zmq.Again:
                    break
                for reply in decoder.decode(message):
                    if inbox := self._inboxes.get(reply.id):
                        inbox.put(reply)
            await asyncio.sleep(0)
        self.fail_all(self._gone())
        raise self._gone()

    def fail_all(self, error: SchedulerGone) -> None:
        for inbox in self._inboxes.values():
            inbox.fail(error)

    async def generate(self, generations: Sequence["Generation"]) -> AsyncGenerator[list[Completion]]:
        """The parts of all answers, as they come. Closing this early aborts what is unfinished."""
        unfinished = {generation.request.id: generation for generation in generations}
        try:
            with self._exchange([generation.request for generation in generations]) as inbox:
                while unfinished:
                    parts = []
                    for output in await inbox.take():
                        if not (isinstance(output, Output) and output.id in unfinished):
                            continue
                        parts.append(part := unfinished[output.id].advance(output))
                        if part.finish_reason:
                            del unfinished[output.id]
                            if not output.finish:
                                self._send([Abort(output.id)])
                    yield parts
        finally:
            if unfinished:
                self._send([Abort(request_id) for request_id in unfinished])

    def cut_short(self, request_ids: Sequence[int]) -> None:
        """End those that are still running. Their readers get what there is."""
        self._send([Abort(request_id, report=True) for request_id in request_ids])

    async def ask(self, command: Command, kind: type[R]) -> R:
        with self._exchange([command]) as inbox:
            (reply,) = await inbox.take()
            assert isinstance(reply, kind)
            return reply

    @contextlib.contextmanager
    def _exchange(self, commands: Sequence[Command]) -> Iterator[Inbox]:
        if not self.alive:
            raise self._gone()
        inbox = Inbox()
        self._send(commands)
        self._inboxes |= {command.id: inbox for command in commands}
        try:
            yield inbox
        finally:
            for command in commands:
                del self._inboxes[command.id]

    def _send(self, commands: Sequence[Command]) -> None:
        self._socket.send(msgpack.encode(commands))  # Queued at once and in order, so not awaited.

    def _gone(self) -> SchedulerGone:
        code = self._process.returncode
        cause = f"signal {-code}" if code < 0 else f"status {code}"
        hint = " The usual cause is a lack of memory: lower --mem-fraction-static." if code == -9 else ""
        return SchedulerGone(f"The scheduler process ended with {cause}.{hint}")


@contextlib.contextmanager
def launch_scheduler(model: str, folder: Path, options: Options, module: str) -> Iterator[SchedulerLink]:
    """Start the process, behind a socket in a folder that only this user can enter."""
    with (
        tempfile.TemporaryDirectory(prefix="radixserve-") as private,
        zmq.Context() as context,
        open_socket(context) as socket,
    ):
        launch = Launch(f"ipc://{private}/socket", model, str(folder), options)
        with load_errors("Cannot make a socket in TMPDIR"):
            socket.bind(launch.address)
        # In a process group of its own, it does not get the terminal's Ctrl-C: we end it.
        command = [sys.executable, "-P", "-m", module]
        env = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}  # It imports just what we would.
        with Popen(command, env=env, stdin=PIPE, bufsize=0, process_group=0) as process:
            assert process.stdin
            try:
                process.stdin.write(json.encode(launch) + b"\n")
                yield SchedulerLink(process, socket)
            finally:
                process.stdin.close()
                with contextlib.suppress(TimeoutExpired):
                    process.wait(WRITE_SECONDS if options.tiered else 0)
                process.kill()
