"""Starts and watches the workers, on rank 0."""

import contextlib
import logging
import socket
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, InvalidStateError, wait
from subprocess import Popen, TimeoutExpired

from msgspec import DecodeError, msgpack

from radixserve.engine.distributed.link import Link, wait_for_hang_up
from radixserve.engine.distributed.messages import Hello, Refusal, encode
from radixserve.engine.distributed.processes import (
    POLL_SECONDS,
    common_settings,
    describe_exit,
    start_workers,
    stop_workers,
)
from radixserve.engine.options import EngineOptions
from radixserve.errors import LoadError, load_errors

log = logging.getLogger(__name__)

JOIN_SECONDS = 300
BLAME_SECONDS = 0.5  # A collective may fail a moment before the link shows which rank was lost.
HELLO_SECONDS = 2
MAX_HELLO_BYTES = 1 << 24


class Supervisor:
    """Starts the workers, waits for them to connect, and stops them all as soon as one is lost."""

    def __init__(self) -> None:
        self.links: dict[int, Link] = {}  # by rank
        self.processes: dict[int, Popen[bytes]] = {}  # this machine's workers, by rank
        self.stopped: Future[str] = Future()  # Its result says why the workers were stopped.
        self.on_loss: list[Callable[[str], None]] = []  # called with the cause, on the watching thread

    def start(self, options: EngineOptions) -> None:
        """Start this machine's workers, and return once those of all nodes have connected."""
        host, port = options.leader_address
        with load_errors(f"Cannot listen for ranks on {host}:{port}, which must be an address of node 0"):
            family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
            listener = socket.create_server(address, family=family, backlog=options.tp_size)
        with listener:
            host, port = listener.getsockname()[:2]
            self.processes = start_workers(options, (host, port))
            if options.nnodes > 1:
                log.info("Waiting for the other nodes at %s, port %d.", host, port)
            listener.settimeout(POLL_SECONDS)
            deadline = time.monotonic() + JOIN_SECONDS
            while missing := [rank for rank in range(1, options.tp_size) if rank not in self.links]:
                self._check_starting(options, missing, deadline)
                with contextlib.suppress(TimeoutError):
                    admit(Link(listener.accept()[0]), options, self.links)
        threading.Thread(target=self._watch, name="radixserve-ranks", daemon=True).start()

    def close(self, reason: str, callbacks: Iterable[Callable[[str], None]] = ()) -> None:
        """Stop all workers, and then give each callback the reason. Only the first call has any effect."""
        with contextlib.suppress(InvalidStateError):
            self.stopped.set_result(reason)
            stop_workers(self.processes.values())
            for link in self.links.values():
                link.close()
            for callback in callbacks:
                callback(reason)

    @contextlib.contextmanager
    def in_lockstep(self) -> Iterator[None]:
        """Guard work that all ranks do together.

        An error may leave the ranks at different collectives, so any error stops the workers. The loss of a
        worker is raised as a LoadError that names its rank.
        """
        try:
            if not self.stopped.done():
                yield
        except BaseException as error:
            if isinstance(error, Exception) and self.links and wait([self.stopped], BLAME_SECONDS).done:
                raise LoadError(self.stopped.result()) from error
            self.close(f"The ranks were ended by an error in rank 0: {error!r}")
            raise
        if self.stopped.done():  # An aborted collective returns as if it had succeeded.
            raise LoadError(self.stopped.result())

    def _check_starting(self, options: EngineOptions, missing: list[int], deadline: float) -> None:
        for rank, process in self.processes.items():
            if process.poll() is not None:
                raise LoadError(describe_exit(rank, process.returncode))
        if time.monotonic() > deadline:
            raise LoadError(
                f"Rank {missing[0]} has not joined in {JOIN_SECONDS} seconds. Start the node with "
                f"--node-rank {missing[0] // options.local_ranks}, the same --dist-init-addr and the same "
                "version."
            )

    def _watch(self) -> None:
        rank, status = wait_for_hang_up(self.links), None
        if process := self.processes.get(rank):
            with contextlib.suppress(TimeoutExpired):
                status = process.wait(POLL_SECONDS)
        self.close(describe_exit(rank, status), self.on_loss)


def admit(link: Link, options: EngineOptions, links: dict[int, Link]) -> None:
    """Add a new connection to `links` if it is from a worker with our settings, and close it otherwise.

    A stray connection, such as a health check's, gets no answer. A rank that connects again replaces itself.
    """
    with contextlib.suppress(OSError, ValueError, DecodeError, RecursionError):
        link.set_receive_timeout(HELLO_SECONDS)
        hello = msgpack.decode(link.receive(MAX_HELLO_BYTES), type=Hello)
        ours, theirs = common_settings(options), hello.settings
        if differences := [
            f"{key} {theirs.get(key)}, not {ours[key]}" for key in ours if theirs.get(key) != ours[key]
        ]:
            refusal = f"A node has {', and '.join(differences)}. Give all the same flags and version."
            log.warning(refusal)
            link.send(encode(Refusal(refusal)))
        elif hello.rank in range(1, options.tp_size):
            link.set_receive_timeout(0)
            if hello.rank in links:
                links[hello.rank].close()
            links[hello.rank] = link
            return
    link.close()
