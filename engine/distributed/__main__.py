"""The entry point of a worker's process. Its one argument is a `Launch`, as JSON."""

import os
import signal
import sys

import msgspec

from radixserve.engine.lifeline import die_with_parent

if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent acts on the terminal's Ctrl-C.
    die_with_parent(os.getpid())
    # Importing torch takes seconds, in which the parent may die, so the lifeline comes first.
    from radixserve.engine.distributed import processes, worker

    worker.Worker(msgspec.json.decode(sys.argv[1], type=processes.Launch)).run()
