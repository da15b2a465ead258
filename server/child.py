"""One scheduler process, from its start to its end."""

import contextlib
import os
import signal
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from subprocess import PIPE, Popen, TimeoutExpired
from time import monotonic

import zmq
import zmq.asyncio
from msgspec import json, msgpack

from radixserve.errors import LoadError, load_errors
from radixserve.scheduler import vitals
from radixserve.scheduler.messages import Command, Failed, Quit, Ready, Reply
from radixserve.scheduler.process import Launch, never_block
from radixserve.server.options import ServerOptions

POLL_MS = 200
BACKLOG_STEPS = 64
# With neither a pulse nor any use of the processor: until it is reported, and until it is replaced.
SILENT_SECONDS, FROZEN_SECONDS = 3, 10
WRITE_SECONDS = 3  # for the tiers, at the end

_replies: msgpack.Decoder[list[Reply]] = msgpack.Decoder(list[Reply])


class Child:
    """It talks through a socket in a folder that only this user can enter."""

    def __init__(self, model: str, folder: Path, options: ServerOptions, module: str) -> None:
        self._options = options
        with contextlib.ExitStack() as stack:
            self._private = tempfile.TemporaryDirectory(prefix="radixserve-")
            address = f"ipc://{stack.enter_context(self._private)}/socket"
            self._socket = stack.enter_context(stack.enter_context(zmq.asyncio.Context()).socket(zmq.PAIR))
            never_block(self._socket)
            with load_errors("Cannot make a socket in TMPDIR"):
                self._socket.bind(address)
            # Only for when the loop does not wait on the socket, or it could swallow a wake-up.
            self._plain_socket: zmq.Socket[bytes] = zmq.Socket.shadow(self._socket.underlying)
            stack.callback(os.close, descriptor := vitals.new_descriptor())
            self._counters = vitals.counters(descriptor)
            with load_errors("The model's path and all flags must be in UTF-8"):
                launch = json.encode(Launch(address, descriptor, model, str(folder), options))
            self._process = Popen(
                [sys.executable, "-P", "-m", module],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},  # It imports just what we would.
                stdin=PIPE,
                bufsize=0,
                pass_fds=[descriptor],
                process_group=0,  # so that it does not get the terminal's Ctrl-C: we end it
            )
            assert self._process.stdin
            stack.enter_context(self._process.stdin)
            self._process.stdin.write(launch + b"\n")
            self._resources = stack.pop_all()
        self._killed = False
        self._examined, self._signs, self._turns = monotonic(), (0, b""), 0
        self._silent = self._stuck = 0.0  # seconds

    @property
    def trouble(self) -> str | None:
        """Why it is not serving. That may pass."""
        silent = self._silent >= SILENT_SECONDS
        return self.verdict() or ("The scheduler process does not respond." if silent else None)

    def verdict(self) -> str | None:
        """Why it is lost. A long step is no reason, short of the watchdog's timeout."""
        if (code := self._process.poll()) is not None:
            cause = f"signal {-code}" if code < 0 else f"status {code}"
            hint = " The usual cause is a lack of memory: lower --mem-fraction-static." if code == -9 else ""
            return f"The scheduler process ended with {cause}.{hint}"
        self._examine()
        if self._silent >= FROZEN_SECONDS:
            return f"The scheduler process was frozen for {FROZEN_SECONDS} seconds."
        if self._stuck >= (timeout := self._options.watchdog_timeout):
            return f"A step took over {timeout:g} seconds. If that is right, raise --watchdog-timeout."
        return None

    def loaded(self, patience_ms: int) -> Ready | None:
        """None while it is still loading."""
        if not self._plain_socket.poll(patience_ms):
            if verdict := self.verdict():
                raise LoadError(f"{verdict} It was still loading the model.")
            return None
        message: Ready | Failed = msgpack.Decoder(Ready | Failed).decode(self._plain_socket.recv())
        self._private.cleanup()  # The connection stays, and a kill now leaves no file behind.
        if isinstance(message, Failed):
            raise LoadError(message.message)
        return message

    def send(self, commands: Sequence[Command]) -> None:
        if commands:
            self._socket.send(msgpack.encode(commands))  # Queued at once and in order, so not awaited.

    async def receive(self) -> list[Reply]:
        """All that has come, after a short wait at most."""
        await self._socket.poll(POLL_MS)
        replies: list[Reply] = []
        with contextlib.suppress(zmq.Again):
            for _ in range(BACKLOG_STEPS):
                replies += _replies.decode(await self._socket.recv(zmq.DONTWAIT))
        return replies

    def kill(self) -> None:
        """With every process that it started."""
        if not self._killed:
            self._killed = True
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._resources.close()

    def wait(self) -> None:
        self._process.wait()

    def end(self) -> None:
        """Once the loop has stopped."""
        try:
            if self._options.tiered and self._counters[vitals.TURNS] and not self._killed:
                with contextlib.suppress(zmq.Again, TimeoutExpired):
                    self._plain_socket.send(msgpack.encode([Quit()]), zmq.DONTWAIT)
                    self._process.wait(WRITE_SECONDS)
        finally:
            self.kill()
            self.wait()

    def _examine(self) -> None:
        if (passed := monotonic() - self._examined) < POLL_MS / 1000:
            return
        self._examined += passed
        passed = min(passed, 1)  # We may have been paused too, with the whole machine.
        pulses, turns = self._counters
        # Native code that holds the GIL stops the pulse, but uses the processor.
        fields = Path(f"/proc/{self._process.pid}/stat").read_bytes().rpartition(b")")[2].split()
        signs = pulses, b" ".join(fields[11:13])
        self._silent = self._silent + passed if pulses and signs == self._signs else 0
        self._stuck = self._stuck + passed if turns and turns == self._turns else 0
        self._signs, self._turns = signs, turns
