"""Rank 0's followers: it gathers them, watches them, and ends them all when one is lost."""

import contextlib
import logging
import socket
import threading
import time
from collections.abc import Callable
from subprocess import Popen, TimeoutExpired

from radixserve.engine.distributed.link import Link, Message, wait_for_hang_up
from radixserve.engine.distributed.processes import (
    POLL_SECONDS,
    end_followers,
    ending,
    greeting,
    start_followers,
)
from radixserve.engine.options import EngineOptions
from radixserve.errors import LoadError, load_errors

log = logging.getLogger(__name__)

JOIN_SECONDS = 300
GREETING_SECONDS = 2


class Crew:
    def __init__(self) -> None:
        self.links: list[Link] = []  # from rank 1 on
        self.loss = ""  # why they can do no more
        self.lost = threading.Event()
        self.on_loss: list[Callable[[], None]] = []  # called from another thread, once they have all ended
        self._processes: dict[int, Popen[bytes]] = {}
        self._closing = threading.Lock()

    def gather(self, options: EngineOptions) -> None:
        host, port = options.leader_address
        with load_errors(f"Cannot listen for ranks on {host}:{port}, which must be an address of node 0"):
            family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
            listener = socket.create_server(address, family=family, backlog=options.tp_size)
        links: dict[int, Link] = {}
        with listener:
            host, port = listener.getsockname()[:2]
            self._processes = start_followers(options, (host, port))
            if options.nnodes > 1:
                log.info("Waiting for the other nodes at %s, port %d.", host, port)
            listener.settimeout(POLL_SECONDS)
            deadline = time.monotonic() + JOIN_SECONDS
            try:
                while missing := [rank for rank in range(1, options.tp_size) if rank not in links]:
                    self._check_starting(options, missing, deadline)
                    with contextlib.suppress(TimeoutError):
                        _admit(listener.accept()[0], options, links)
            finally:
                self.links = [links[rank] for rank in sorted(links)]
        threading.Thread(target=self._watch, name="radixserve-ranks", daemon=True).start()

    def close(self, reason: str) -> bool:
        """Only the first call does anything, and returns True."""
        if not self._closing.acquire(blocking=False):
            return False
        self.loss = reason
        self.lost.set()
        end_followers(self._processes.values())
        for link in self.links:
            link.close()
        return True

    def _check_starting(self, options: EngineOptions, missing: list[int], deadline: float) -> None:
        for rank, process in self._processes.items():
            if process.poll() is not None:
                raise LoadError(ending(rank, process.returncode))
        if time.monotonic() > deadline:
            raise LoadError(
                f"Rank {missing[0]} has not joined in {JOIN_SECONDS} seconds. Start the node with "
                f"--node-rank {missing[0] // options.local_ranks}, and the same --dist-init-addr."
            )

    def _watch(self) -> None:
        rank, status = 1 + wait_for_hang_up(self.links), None
        if process := self._processes.get(rank):
            with contextlib.suppress(TimeoutExpired):
                status = process.wait(POLL_SECONDS)
        if self.close(ending(rank, status)):
            for tell in self.on_loss:
                tell()


def _admit(connection: socket.socket, options: EngineOptions, links: dict[int, Link]) -> None:
    """A stray connection, such as a health check's, is dropped. A rank that dials again replaces itself."""
    try:
        connection.settimeout(GREETING_SECONDS)
        link, ours = Link(connection), greeting(options)
        facts = link.receive(most_bytes=0).facts
        rank, theirs = facts["rank"], facts["greeting"]
        if differences := [
            f"{key} {theirs[key]}, not {ours[key]}" for key in ours if theirs[key] != ours[key]
        ]:
            refusal = f"A node has {', and '.join(differences)}. Give all the same flags and version."
            log.warning(refusal)
            link.send(Message({"refusal": refusal}))
        elif rank in range(1, options.tp_size):
            connection.settimeout(None)
            if rank in links:
                links[rank].close()
            links[rank] = link
            return
    except (OSError, ValueError, KeyError, TypeError):
        pass
    connection.close()
