"""Moves bytes between the pools and the tiers. Steps only copy memory, and threads wait for storage."""

import contextlib
import logging
import threading
import weakref
from collections.abc import Callable
from functools import partial
from queue import Empty, SimpleQueue
from time import monotonic
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from radixserve.engine.pools import Pools
from radixserve.engine.step import Answer, Order
from radixserve.engine.tiers.entry import BLOCK
from radixserve.engine.tiers.stack import Stack
from radixserve.ops.base import Ops

log = logging.getLogger(__name__)

STALL_SECONDS = 5  # without progress, after which all that waits for a thread is a miss
NAP_SECONDS = 0.002  # with nothing to compute, before the scheduler looks for messages again
BACKLOG_STEPS = 8  # of `Ops.transfer_bytes`, waiting to be written. Saves past that are skipped.
EXPONENT_BITS = 0x7F80  # of a bfloat16, or of the upper half of a float32


class Piece(NamedTuple):
    order: Order
    rows: range
    data: Tensor


class Lane:
    """A thread that takes orders in turn."""

    def __init__(self, done: SimpleQueue[Answer | Piece]) -> None:
        self.open: dict[int, int] = {}  # orders, and the bytes that each holds
        self._moved = 0.0
        self._finished = self._given_up = 0  # the latest such orders
        self.owed = 0  # an order to carry out even if it has been given up
        self._jobs: SimpleQueue[tuple[int, Callable[[], Answer]] | None] = SimpleQueue()
        threading.Thread(target=self._serve, args=[done], name="radixserve-tier", daemon=True).start()

    @property
    def stalled(self) -> bool:
        return self._finished < self._given_up

    @property
    def owing(self) -> bool:
        return self._finished < self.owed

    def put(self, order: Order, job: Callable[[], Answer], size: int = 0) -> None:
        if not self.open:
            self.progress()
        self.open[order.id] = size
        self._jobs.put((order.id, job))

    def progress(self) -> None:
        self._moved = monotonic()

    def give_up(self) -> list[int]:
        """The orders to answer with a miss, if the thread is stuck."""
        if not self.open or monotonic() - self._moved < STALL_SECONDS:
            return []
        stuck, self.open = list(self.open), {}
        self._given_up = stuck[-1]
        return stuck

    def stop(self) -> None:
        self.open = {}
        self._jobs.put(None)

    def _serve(self, done: SimpleQueue[Answer | Piece]) -> None:
        while item := self._jobs.get():
            try:
                answer = item[1]() if item[0] in self.open or item[0] == self.owed else Answer(item[0])
            except Exception:
                log.exception("A tier's order failed.")
                answer = Answer(item[0])
            self.progress()
            self._finished = item[0]
            done.put(answer)
            del item  # or it would keep the engine alive


class Transfers:
    """Finding, loading and writing each have a thread, so that none waits for another."""

    def __init__(self, stack: Stack, pools: Pools, ops: Ops) -> None:
        self.stack, self._pools, self._ops = stack, pools, ops
        self._done: SimpleQueue[Answer | Piece] = SimpleQueue()
        self._lanes = self._finder, self._loader, self._writer = [Lane(self._done) for _ in range(3)]
        for lane in self._lanes:
            weakref.finalize(self, lane.stop)
        largest = max(width * (1 if pool == "recurrent" else BLOCK) for pool, width in stack.widths.items())
        self._pieces = threading.Semaphore(max(ops.transfer_bytes // largest, 2))
        self._answers: list[Answer] = []

    def start(self, order: Order) -> None:
        stack, writer = self.stack, self._writer
        lane = {"find": self._finder, "load": self._loader}.get(order.action, writer)
        if order.action == "clear":  # Until it is done, what the tiers hold is not to be found.
            lane.owed = order.id
            lane.put(order, partial(self._clear, order))
        elif lane.stalled or (order.action == "find" and writer.owing):
            self._answers.append(Answer(order.id))
        elif order.action == "find":
            lane.put(order, lambda: Answer(order.id, *stack.find(order, lane.progress)))
        elif order.action == "load":
            lane.put(order, partial(self._load, order))
        elif order.action == "touch":
            lane.put(order, lambda: Answer(order.id, stack.touch(order, lane.progress)))
        elif sum(writer.open.values()) >= BACKLOG_STEPS * self._ops.transfer_bytes:
            stack.complain("", "writing has fallen behind, so a prefix was not saved")
            self._answers.append(Answer(order.id))
        else:
            data = self._pools.read(order.pool, order.source)
            lane.put(order, partial(self._save, order, data, self._ops.fence()), data.nbytes)

    def advance(self, idle: bool) -> list[Answer]:
        """Put what has been read into the pools. Gives the orders that are done."""
        arrived: list[Answer | Piece] = []
        if idle and not self._answers and any(lane.open for lane in self._lanes):
            with contextlib.suppress(Empty):
                arrived.append(self._done.get(timeout=NAP_SECONDS))
        arrived += [self._done.get() for _ in range(self._done.qsize())]
        answers, self._answers = self._answers, []
        for item in arrived:
            if isinstance(item, Piece):
                if item.order.id in self._loader.open:  # If it was given up, its slots are another's.
                    slots = item.order.target[item.rows.start : item.rows.stop]
                    self._pools.write(item.order.pool, slots, item.data)
                self._pieces.release()
                self._loader.progress()  # It may have been waiting for us.
            elif any(lane.open.pop(item.id, None) is not None for lane in self._lanes):
                answers.append(item)
        if stuck := [number for lane in self._lanes for number in lane.give_up()]:
            self.stack.complain("", f"it has not answered for {STALL_SECONDS} seconds")
        return answers + list(map(Answer, stuck))

    def _load(self, order: Order) -> Answer:
        loaded = 0
        for rows, payload in self.stack.load(order):
            data, loaded = self._ops.stage(torch.from_numpy(np.frombuffer(payload, np.uint8))), rows.stop
            self._pieces.acquire()
            self._done.put(Piece(order, rows, data))
        return Answer(order.id, order.start + loaded)

    def _save(self, order: Order, data: Tensor, copied: Callable[[], None]) -> Answer:
        copied()
        # A prompt's chunks are saved before its logits can show that something went wrong.
        wide = order.pool == "recurrent" or self._ops.dtype == torch.float32
        numbers = data.numpy().reshape(-1).view("<u2")[wide :: 1 + wide]
        if (numbers & EXPONENT_BITS == EXPONENT_BITS).any():
            self.stack.complain("", "a prefix held NaN or infinity, so it was not saved")
        else:
            self.stack.save(order, data.numpy().reshape(-1).data, self._writer.progress)
        return Answer(order.id)

    def _clear(self, order: Order) -> Answer:
        self.stack.clear()
        return Answer(order.id)
