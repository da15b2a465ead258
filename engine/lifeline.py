"""Has the kernel kill a process when another dies, even if the first is stopped or holds the GIL.

An `owner` is a process id, or a negative group id.
"""

import fcntl
import os
import select
import signal
import sys


def die_with_parent(owner: int) -> None:
    """The parent holds our standard input open, and writes no more, so it closes however the parent dies."""
    _kill_on_hang_up(sys.stdin.fileno(), owner)
    if select.select([sys.stdin], [], [], 0)[0]:
        os.kill(owner, signal.SIGKILL)  # It had closed before we asked.


def take_along(owner: int) -> None:
    """When we die. Whichever end of the pipe is closed first, the other still sees it."""
    for end in os.pipe():
        _kill_on_hang_up(end, owner)


def _kill_on_hang_up(descriptor: int, owner: int) -> None:
    fcntl.fcntl(descriptor, fcntl.F_SETOWN, owner)
    fcntl.fcntl(descriptor, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(descriptor, fcntl.F_SETFL, os.O_ASYNC)
