"""The TCP connection between rank 0 and one worker."""

import contextlib
import select
import socket
import struct
from multiprocessing.connection import Connection

# The operating system answers keep-alive probes, so a lost machine times out, but a busy rank never does.
SILENCE_SECONDS, PROBE_SECONDS = 15, 3


class Link:
    """Carries whole messages, as bytes. A broken link raises ConnectionError or TimeoutError."""

    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        self.local_host: str = connection.getsockname()[0]
        connection.setblocking(True)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for name, value in [
            (socket.TCP_NODELAY, 1),
            (socket.TCP_KEEPIDLE, PROBE_SECONDS),
            (socket.TCP_KEEPINTVL, PROBE_SECONDS),
            (socket.TCP_USER_TIMEOUT, 1000 * SILENCE_SECONDS),
        ]:
            connection.setsockopt(socket.IPPROTO_TCP, name, value)
        # Connection does the framing. Never call its `recv`, which would unpickle what the network sends.
        self._frames = Connection(connection.dup().detach())

    def send(self, message: bytes) -> None:
        self._frames.send_bytes(message)

    def receive(self, max_bytes: int | None = None) -> bytes:
        try:
            return self._frames.recv_bytes(max_bytes)
        except (EOFError, OSError) as error:
            raise ConnectionError("The other end has hung up, or is not a rank.") from error

    def set_receive_timeout(self, seconds: int) -> None:
        """Make `receive` fail after so long a silence, or never if `seconds` is 0."""
        # Connection reads the descriptor directly, so `socket.settimeout` would not apply.
        self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", seconds, 0))

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)  # Closing alone would not wake a thread that waits on it.
        self.socket.close()
        self._frames.close()


def wait_for_hang_up(links: dict[int, Link]) -> int:
    """Return the rank whose link breaks first. It reads nothing, so other threads may use the links."""
    poll, ranks = select.poll(), {link.socket.fileno(): rank for rank, link in links.items()}
    if -1 in ranks:  # A link has been closed already.
        return ranks[-1]
    for descriptor in ranks:
        poll.register(descriptor, select.POLLRDHUP)
    return ranks[poll.poll()[0][0]]
