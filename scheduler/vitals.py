"""Signs of life, in memory that the scheduler process shares with the front end."""

import mmap
import os

HEARTBEATS, TURNS = range(2)
SIZE = 16


def new_descriptor() -> int:
    descriptor = os.memfd_create("radixserve-vitals")
    os.ftruncate(descriptor, SIZE)
    return descriptor


def counters(descriptor: int) -> "memoryview[int]":
    """A thread counts HEARTBEATS however long a step takes, and the main loop counts its TURNS."""
    return memoryview(mmap.mmap(descriptor, SIZE)).cast("Q")
