"""The scheduler as a process: `python -m radixserve.scheduler.process`, with a Launch on standard input."""

import gc
import logging
import os
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path

import zmq
from msgspec import Struct, json, msgpack

from radixserve.errors import LoadError
from radixserve.scheduler.messages import Command, Failed, Ready, Reply
from radixserve.scheduler.options import Options
from radixserve.scheduler.scheduler import Scheduler

WRITE_SECONDS = 3  # for the tiers, at the end

Start = Callable[[str, Path, Options], tuple[Scheduler, Ready]]


class Launch(Struct):
    address: str
    model: str
    folder: str
    options: Options


def configure_logging() -> None:
    logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%H:%M:%S")
    logging.getLogger("radixserve").setLevel(logging.INFO)


def open_socket(context: zmq.Context[zmq.Socket[bytes]]) -> zmq.Socket[bytes]:
    """One end of the link. Its queues are unbounded, so neither side ever blocks on a send."""
    socket = context.socket(zmq.PAIR)
    socket.hwm, socket.linger = 0, 0
    return socket


def serve(scheduler: Scheduler, socket: zmq.Socket[bytes]) -> None:
    decoder: msgpack.Decoder[list[Command]] = msgpack.Decoder(list[Command])
    while True:
        replies: list[Reply] = []
        while not (scheduler.busy or replies) or socket.poll(0):
            for command in decoder.decode(socket.recv()):
                replies += scheduler.handle(command)
            replies += scheduler.inspector.explained()
        if scheduler.busy:
            replies += scheduler.step()
            replies += scheduler.inspector.explained()
        if replies:
            socket.send(msgpack.encode(replies))


def _exit_with_parent(started: list[Scheduler]) -> None:
    """The parent holds our standard input open, so it closes however the parent dies."""
    os.read(sys.stdin.fileno(), 1)
    deadline = time.monotonic() + WRITE_SECONDS
    while started and started[0].cache.transferring and time.monotonic() < deadline:
        time.sleep(0.01)
    os._exit(0)


def main(start: Start | None = None) -> None:
    """A benchmark may `start` a scheduler of its own."""
    launch = json.decode(sys.stdin.buffer.readline(), type=Launch)
    started: list[Scheduler] = []
    threading.Thread(target=_exit_with_parent, args=[started], daemon=True).start()
    configure_logging()
    socket = open_socket(zmq.Context())
    socket.connect(launch.address)
    from radixserve.scheduler.startup import start_scheduler  # The front end imports this module too.

    try:
        scheduler, ready = (start or start_scheduler)(launch.model, Path(launch.folder), launch.options)
    except LoadError as error:
        socket.send(msgpack.encode(Failed(str(error))))
        threading.Event().wait()  # for the parent to read that, and leave
    else:
        started.append(scheduler)
        gc.freeze()  # or each full collection would pause the streams to walk torch's objects
        socket.send(msgpack.encode(ready))
        try:
            serve(scheduler, socket)
        except LoadError as error:
            print(f"radixserve: {error}", file=sys.stderr, flush=True)
            os._exit(1)


if __name__ == "__main__":
    main()
