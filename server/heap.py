"""Gives freed memory back. glibc would keep, for each thread, the most that it ever took to tokenize."""

import ctypes
import functools
import threading
import time

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3  # of malloc.h
KEPT_BYTES = 512 << 10  # asyncio reads 256 KiB at a time, which should not cost a mapping.
TRIM_SECONDS = 1


@functools.cache
def keep_trimmed() -> None:
    libc = ctypes.CDLL(None)
    # malloc_trim leaves the top of a thread's heap alone, and glibc's own threshold for it grows to 64 MiB.
    libc.mallopt(M_TRIM_THRESHOLD, KEPT_BYTES)
    libc.mallopt(M_MMAP_THRESHOLD, KEPT_BYTES)

    def trim() -> None:
        while True:
            time.sleep(TRIM_SECONDS)
            libc.malloc_trim(0)

    threading.Thread(target=trim, name="trim", daemon=True).start()
