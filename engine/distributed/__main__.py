"""A follower's process, with what `start_followers` tells it on standard input."""

import json
import os
import signal
import sys

from radixserve.engine.lifeline import die_with_parent


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The terminal's Ctrl-C is for the parent to act on.
    if not (launch := sys.stdin.buffer.readline()):
        return
    die_with_parent(os.getpid())
    from radixserve.engine.distributed.follower import (
        Follower,  # It takes seconds, in which the parent may die.
    )

    Follower(**json.loads(launch)).run()


if __name__ == "__main__":
    main()
