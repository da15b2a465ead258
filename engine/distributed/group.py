"""The collectives, on torch.distributed. They leave its default group to the program that embeds us."""

import functools
import os
import socket
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import numpy as np
import torch
import torch.distributed
from torch import Tensor

from radixserve.ops.base import Ops

dist: Any = torch.distributed  # Its stubs lack the backends' collectives.

MEETING = timedelta(seconds=60)  # All ranks are there by then, so only a blocked port takes this long.
# For a rank that is frozen. One that has died is noticed at once, by its link.
COLLECTIVE = timedelta(minutes=10)


def serve_store(host: str, one_machine: bool) -> tuple[Any, str | int]:
    """Where ranks learn each other's addresses, and its path or port."""
    if one_machine:
        # A TCPStore would ask DNS for the name of the loopback address. This file goes with the process,
        # however that ends. It is never closed, since the store writes to its path as it is destroyed.
        path = f"/proc/{os.getpid()}/fd/{os.memfd_create('radixserve-ranks')}"
        return find_store(host, path), path
    # Left to itself, the store listens on every interface, whatever its host.
    listener = socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    port = listener.getsockname()[1]
    store = dist.TCPStore(host, port, is_master=True, timeout=MEETING, master_listen_fd=listener.detach())
    return store, port


def find_store(host: str, place: str | int) -> Any:
    return dist.FileStore(place) if isinstance(place, str) else dist.TCPStore(host, place, timeout=MEETING)


def open_group(store: Any, rank: int, size: int, ops: Ops, host: str, one_machine: bool) -> "Group":
    """`host` is this rank's address."""
    if ops.device.type == "cuda":
        if one_machine:
            os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
        options = dist.ProcessGroupNCCL.Options()
        options._timeout = COLLECTIVE
        backend = dist.ProcessGroupNCCL(store, rank, size, options)
    else:
        # Left to itself, gloo listens on whatever address the machine's name resolves to.
        options = dist.ProcessGroupGloo._Options()
        options._timeout, options._devices = COLLECTIVE, [dist.ProcessGroupGloo.create_device(hostname=host)]
        backend = dist.ProcessGroupGloo(store, rank, size, options)
    group = (OrderedGroup if ops.exact else Group)(backend, rank, size)
    # NCCL takes its memory at the first collective, and that must be before the pools are sized.
    group.all_reduce(torch.zeros(1, device=ops.device))
    return group


class Group:
    """Every rank makes the same calls, with tensors of the same shape."""

    def __init__(self, backend: Any, rank: int, size: int) -> None:
        self._backend, self._rank, self._size = backend, rank, size

    def all_reduce(self, x: Tensor) -> None:
        if len(x):
            self._run(self._backend.allreduce, dist.AllreduceOptions(), [x])

    def broadcast(self, x: Tensor) -> None:
        """From rank 0."""
        self._run(self._backend.broadcast, dist.BroadcastOptions(), [x])

    def gather(self, x: Tensor, widths: Sequence[int]) -> Tensor:
        """As in Shard."""
        if self._rank:
            self._run(self._backend.gather, dist.GatherOptions(), [], [x])
            return x
        parts = [torch.empty_like(x) for _ in widths]
        self._run(self._backend.gather, dist.GatherOptions(), [parts], [x])
        return torch.cat([part[:, :width] for part, width in zip(parts, widths, strict=True)], 1)

    def abort(self) -> None:
        """From any thread. NCCL would wait for a dead rank, where gloo fails as its connections close."""
        self._backend.abort()

    @staticmethod
    def _run(collective: Any, options: Any, *tensors: Any) -> None:
        options.asyncOp = False  # NCCL then queues it on our own stream, and so in a graph that is recorded.
        if (work := collective(*tensors, options)) is not None:
            work.wait()


class OrderedGroup(Group):
    """Adds in the order of ranks. gloo's order depends on where a number lies in its tensor.

    It computes with NumPy, since PyTorch would start threads that spin beside the kernels' own.
    """

    def all_reduce(self, x: Tensor) -> None:
        if len(x):
            others = [rank for rank in range(self._size) if rank != self._rank]
            x.numpy()[:] = functools.reduce(np.add, self._trade(x, others, others))

    def gather(self, x: Tensor, widths: Sequence[int]) -> Tensor:
        if self._rank:
            self._trade(x, [0], [])
            return x
        parts = zip(self._trade(x, [], range(1, self._size)), widths, strict=True)
        return torch.from_numpy(np.concatenate([part[:, :width] for part, width in parts], 1))

    def _trade(self, x: Tensor, targets: Sequence[int], sources: Sequence[int]) -> list[np.ndarray]:
        """Sends x, and gives it among those received, by rank."""
        parts = {rank: torch.empty_like(x) for rank in sources}
        works = [self._backend.recv([part], rank, 0) for rank, part in parts.items()]
        works += [self._backend.send([x], rank, 0) for rank in targets]
        for work in works:
            work.wait()
        parts[self._rank] = x
        return [parts[rank].numpy() for rank in sorted(parts)]
