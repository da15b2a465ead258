"""What a tier must do, and the tier in host memory."""

import threading
from collections import OrderedDict
from typing import Protocol

from radixserve.ops import host


class Storage(Protocol):
    """A tier stores entries by name. It may lose any of them, and may raise at any time.

    Several threads call it at once. `size` is the number of bytes that the entry should have.
    """

    label: str

    @property
    def used(self) -> int: ...  # bytes
    @property
    def capacity(self) -> int: ...

    def has(self, name: bytes, size: int) -> bool: ...

    def read(self, name: bytes, size: int) -> bytearray | None: ...

    def write(self, name: bytes, header: bytes, payload: memoryview) -> None: ...

    def touch(self, name: bytes) -> bool | None:
        """Mark an entry as just used. Returns whether it exists, or None if the tier cannot tell."""

    def remove(self, name: bytes) -> None: ...

    def clear(self) -> None: ...


class HostMemory:
    """Evicts the least recently used entry first."""

    label = "host"

    def __init__(self, capacity: int) -> None:
        self.used, self.capacity = 0, capacity
        self._entries = OrderedDict[bytes, bytearray]()
        self._lock = threading.RLock()

    def has(self, name: bytes, size: int) -> bool:
        return name in self._entries

    def read(self, name: bytes, size: int) -> bytearray | None:
        return self._entries.get(name)

    def write(self, name: bytes, header: bytes, payload: memoryview) -> None:
        entry = bytearray().join([header, payload])
        with self._lock:
            self.remove(name)
            self._entries[name] = entry
            self.used += len(entry)
            while self.used > self.capacity:
                self.remove(next(iter(self._entries)))

    def touch(self, name: bytes) -> bool:
        with self._lock:
            if held := name in self._entries:
                self._entries.move_to_end(name)
        return held

    def remove(self, name: bytes) -> None:
        with self._lock:
            self.used -= len(self._entries.pop(name, b""))

    def clear(self) -> None:
        with self._lock:
            self._entries.clear()
            self.used = 0
        host.trim_heap()
