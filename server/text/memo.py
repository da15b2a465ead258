"""Keeps rendered and tokenized parts of recent chats, so that a next turn pays only for what is new."""

import sys
import threading
from collections.abc import Hashable
from typing import Any

from cachetools import LRUCache

MAX_BYTES = 64 << 20
ENTRY_BYTES = 512  # about what the LRU cache's own tables and tuples take for each entry

# Keys hold their whole content instead of a digest, so that a hit cannot be a collision.
Key = tuple[Hashable, ...]


class Memo:
    """A least-recently-used map that is bounded in bytes. Threads may share one.

    Keys and values are flat tuples, such as of strings and bytes.
    """

    def __init__(self, max_bytes: int = MAX_BYTES) -> None:
        self._entries: LRUCache[Key, tuple[Any, int]] = LRUCache(max_bytes, lambda entry: entry[1])
        self._lock = threading.Lock()

    def get(self, key: Key) -> Any:
        """Return the value of `key`, or None."""
        with self._lock:
            entry = self._entries.get(key)
        return entry and entry[0]

    def put(self, key: Key, value: tuple[Any, ...]) -> None:
        size = ENTRY_BYTES + sum(map(sys.getsizeof, key + value))
        with self._lock:
            if size <= self._entries.maxsize // 8:  # One huge message must not push out every other chat.
                self._entries[key] = value, size

    def clear(self) -> None:
        with self._lock:
            self._entries.clear()


class MemoView:
    """One chat's view of the entries of one cache_salt. New entries reach the memo only through `commit`.

    The view holds whatever it has seen, so that a chat that is larger than the memo still reuses its own work
    for each boundary and mark.
    """

    def __init__(self, memo: Memo, salt: str | None) -> None:
        self._memo, self._salt = memo, salt
        self._seen: dict[Key, Any] = {}
        self._new: list[Key] = []

    def get(self, key: Key) -> Any:
        """Return the value of `key`, or None."""
        if (value := self._seen.get(key)) is None:
            value = self._seen[key] = self._memo.get((self._salt, *key))
        return value

    def put(self, key: Key, value: tuple[Any, ...]) -> None:
        self._seen[key] = value
        self._new.append(key)

    def commit(self) -> None:
        for key in self._new:
            self._memo.put((self._salt, *key), self._seen[key])
