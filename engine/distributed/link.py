"""The connection between rank 0 and another. A message is a JSON object and some arrays of int32."""

import contextlib
import json
import select
import socket
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from radixserve.ops.batch import Ints

# The kernels at both ends probe each other, so this finds a lost machine and never a busy process.
SILENCE_SECONDS, PROBE_SECONDS = 15, 3
MAX_FACTS_BYTES = 1 << 24

_SIZES = struct.Struct("<QQ")  # bytes of the JSON, and of the arrays


class Message(NamedTuple):
    facts: dict[str, Any]
    arrays: Sequence[Ints] = ()

    def __bytes__(self) -> bytes:
        text = json.dumps([self.facts, [len(array) for array in self.arrays]]).encode()
        data = b"".join(array.astype("<i4", copy=False).tobytes() for array in self.arrays)
        return _SIZES.pack(len(text), len(data)) + text + data


class Link:
    """A broken one raises OSError."""

    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        self.here: str = connection.getsockname()[0]
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for name, value in [
            (socket.TCP_NODELAY, 1),
            (socket.TCP_KEEPIDLE, PROBE_SECONDS),
            (socket.TCP_KEEPINTVL, PROBE_SECONDS),
            (socket.TCP_USER_TIMEOUT, 1000 * SILENCE_SECONDS),
        ]:
            connection.setsockopt(socket.IPPROTO_TCP, name, value)

    def send(self, message: Message | bytes) -> None:
        self.socket.sendall(bytes(message))

    def receive(self, most_bytes: int = 1 << 40) -> Message:
        text_bytes, data_bytes = _SIZES.unpack(self._read(_SIZES.size))
        if text_bytes > MAX_FACTS_BYTES or data_bytes > most_bytes:
            raise ConnectionError("The other end is not a rank.")
        facts, lengths = json.loads(self._read(text_bytes))
        data = np.frombuffer(self._read(data_bytes), "<i4")
        return Message(facts, np.split(data, np.cumsum(lengths, dtype=np.int64))[:-1])

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)  # Closing alone would not wake a thread that waits on it.
        self.socket.close()

    def _read(self, size: int) -> bytearray:
        data = bytearray(size)
        rest = memoryview(data)
        while rest:
            if not (count := self.socket.recv_into(rest)):
                raise ConnectionError("The other rank has hung up.")
            rest = rest[count:]
        return data


def wait_for_hang_up(links: Sequence[Link]) -> int:
    """Which one breaks first. It reads nothing, so another thread may use them meanwhile."""
    poll, numbers = select.poll(), [link.socket.fileno() for link in links]
    if -1 in numbers:
        return numbers.index(-1)
    for number in numbers:
        poll.register(number, select.POLLRDHUP)
    return numbers.index(poll.poll()[0][0])
