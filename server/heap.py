"""Returns freed memory to the operating system.

Otherwise glibc keeps, for each thread, the most memory that the thread has ever needed to tokenize.
"""

import ctypes
import functools
import threading
import time

from radixserve.ops import host

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3  # mallopt's parameters, from malloc.h
KEPT_BYTES = 512 << 10  # asyncio reads 256 KiB at a time, and such a buffer should not need an mmap.
TRIM_SECONDS = 1


@functools.cache
def keep_trimmed() -> None:
    """Start a thread that trims the heap every second. Later calls do nothing."""
    libc = ctypes.CDLL(None)
    # malloc_trim leaves the top of a thread's heap alone, and glibc's own threshold for it grows to 64 MiB.
    libc.mallopt(M_TRIM_THRESHOLD, KEPT_BYTES)
    libc.mallopt(M_MMAP_THRESHOLD, KEPT_BYTES)

    def trim() -> None:
        while True:
            time.sleep(TRIM_SECONDS)
            host.trim_heap()

    threading.Thread(target=trim, name="trim", daemon=True).start()
