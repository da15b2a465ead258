"""Ties one process's life to another's.

The kernel sends SIGKILL when a pipe closes, so this works even if the victim is stopped or holds the GIL.
The victim is called `owner`, as in fcntl's F_SETOWN: a process id, or a process group's id negated.
"""

import fcntl
import os
import select
import signal
import sys


def die_with_parent(owner: int) -> None:
    """Have `owner` killed when this process's parent dies.

    The parent must hold our standard input open and write no more to it. It closes however the parent dies.
    """
    _kill_on_hang_up(sys.stdin.fileno(), owner)
    if select.select([sys.stdin], [], [], 0)[0]:
        os.kill(owner, signal.SIGKILL)  # The pipe closed before the signal was set up.


def take_along(owner: int) -> None:
    """Have `owner` killed when this process dies."""
    # Both ends get the signal set up: whichever the kernel closes first, the other sees the hang-up.
    for end in os.pipe():
        _kill_on_hang_up(end, owner)


def _kill_on_hang_up(descriptor: int, owner: int) -> None:
    fcntl.fcntl(descriptor, fcntl.F_SETOWN, owner)
    fcntl.fcntl(descriptor, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(descriptor, fcntl.F_SETFL, os.O_ASYNC)
