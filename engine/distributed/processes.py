"""Starts and ends a machine's followers. Imports no torch."""

import contextlib
import json
import logging
import os
import signal
import sys
import time
from collections.abc import Iterable
from pathlib import Path
from subprocess import PIPE, Popen
from typing import Any

from radixserve.engine.options import EngineOptions
from radixserve.errors import LoadError

log = logging.getLogger(__name__)

PROTOCOL = 1  # Raise it with any change to the messages or the collectives.
REFUSED = 3  # the exit status of a follower that would fail in the same way again
POLL_SECONDS = 0.2


def greeting(options: EngineOptions) -> dict[str, Any]:
    """What a follower and rank 0 must agree on, before anything else."""
    return {"--tp-size": options.tp_size, "--nnodes": options.nnodes, "protocol": PROTOCOL}


def start_followers(
    options: EngineOptions, address: tuple[str, int], own: dict[str, Any] | None = None
) -> dict[int, Popen[bytes]]:
    """By rank. They stay in our process group, and end when their standard input does, however we die.

    `own` is what they take from this machine's command line, and not from rank 0's.
    """
    first, processes = options.node_rank * options.local_ranks, {}
    command = [sys.executable, "-P", "-m", "radixserve.engine.distributed"]
    env = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}  # They import just what we would.
    for rank in range(max(first, 1), first + options.local_ranks):
        launch = {"rank": rank, "address": address, "greeting": greeting(options), "own": own}
        processes[rank] = process = Popen(command, env=env, stdin=PIPE, bufsize=0)
        assert process.stdin
        with contextlib.suppress(BrokenPipeError):  # Whoever watches it will find that it has ended.
            process.stdin.write(json.dumps(launch).encode() + b"\n")
    return processes


def end_followers(processes: Iterable[Popen[bytes]]) -> None:
    for process in processes:
        with process:
            process.kill()


def ending(rank: int, status: int | None) -> str:
    if status is None:
        return f"Rank {rank} has ended, or its machine cannot be reached."
    return f"Rank {rank} ended with {f'signal {-status}' if status < 0 else f'status {status}'}."


def run_node(model: str, folder: Path, options: EngineOptions) -> None:
    """All that a node other than the first does. Its followers end with rank 0, so it starts new ones."""
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    own = {"model": model, "folder": str(folder), "threads": options.threads}
    while True:
        log.info("Node %d is waiting for rank 0 at %s.", options.node_rank, options.dist_init_addr)
        processes = start_followers(options, options.leader_address, own)
        try:
            while not (ended := [rank for rank, each in processes.items() if each.poll() is not None]):
                time.sleep(POLL_SECONDS)
            time.sleep(POLL_SECONDS)  # for the one that knows the cause
        finally:
            end_followers(processes.values())
        if any(each.returncode == REFUSED for each in processes.values()):
            raise LoadError(f"Node {options.node_rank} cannot run its share of the model.")
        status = processes[ended[0]].returncode
        log.warning(ending(ended[0], status) if status else "Rank 0 has hung up.")
