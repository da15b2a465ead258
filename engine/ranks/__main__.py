"""A follower's process, with what `start_followers` tells it on standard input."""

import json
import os
import signal
import sys
import threading


def _exit_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)
    os._exit(0)


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The terminal's Ctrl-C is for the parent to act on.
    if not (launch := sys.stdin.buffer.readline()):
        return
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    from radixserve.engine.ranks.follower import Follower  # It takes seconds, in which the parent may die.

    Follower(**json.loads(launch)).run()


if __name__ == "__main__":
    main()
