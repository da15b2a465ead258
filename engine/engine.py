"""Loads a model, and runs steps on it."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from radixserve.engine.distributed.peers import Peers, Task
from radixserve.engine.grammars import Grammars
from radixserve.engine.logits_processor import LogitsProcessor
from radixserve.engine.options import EngineOptions
from radixserve.engine.runner import Runner, memory_errors
from radixserve.engine.sampler import Chosen, choose
from radixserve.engine.step import Answer, Choices, Step, StepResult, TierUsage
from radixserve.engine.tiers.setup import fingerprint, open_tiers
from radixserve.engine.tiers.stack import Stack
from radixserve.engine.tiers.transfers import Transfers
from radixserve.errors import LoadError
from radixserve.models.config import load_config
from radixserve.ops import host
from radixserve.ops.batch import Batch, Ints, SlotTable, StateTable

log = logging.getLogger(__name__)

# Beside a GPU. A CPU's step takes far longer than its masks, and its cores are taken.
MASK_THREADS = 8
PROBE_TOKENS = 80  # past attention's first block of keys


class Pending(NamedTuple):
    chosen: list[Chosen]
    orders: list[int]
    answers: list[Answer]
    wait: Callable[[], None]
    guides: dict[int, LogitsProcessor]  # those that have yet to get their token

    def tell_guides(self) -> None:
        if self.guides:
            self.wait()
            tokens = [token for run in self.chosen for token in run.tokens.tolist()]
            for row, guide in self.guides.items():
                guide.take(tokens[row])
            self.guides.clear()


class Engine:
    """Steps run in the order of `submit`, and one may be submitted before the last is collected.

    A step has at most `prefill_tokens` of prompts, and one more token for each of its `sequences`.
    """

    @memory_errors()
    def __init__(
        self,
        model: str,
        folder: Path,
        options: EngineOptions,
        prefill_tokens: int | None,
        sequences: int,
        peers: Peers | None = None,
    ) -> None:
        self.config = load_config(folder)
        self.context = options.context_length or self.config.context
        if self.context > self.config.context:
            raise LoadError(
                f"--context-length is {self.context:,}, but the model's is {self.config.context:,}. Lower it."
            )
        self._runner = runner = Runner(
            Task(model, folder, options, prefill_tokens, sequences), self.config, peers
        )
        self.ops = ops = runner.ops
        self.asynchronous, self.prefill_tokens, self.reach = (
            ops.asynchronous,
            runner.prefill_tokens,
            runner.reach,
        )
        self.pools = runner.pools
        self.window, self.chunked = (
            (runner.window.size, runner.window.chunked) if runner.window else (0, False)
        )
        each = f", in each of {options.tp_size} ranks" if peers else ""
        log.info("Running in %s on %s, with %s%s.", ops.dtype, ops.device, ops.name, each)
        threads = min(max(host.usable_cores() // 2, 1), MASK_THREADS) if ops.asynchronous else 1
        self.grammars = Grammars(folder, self.config.vocab, self.config.eos_ids, threads)
        self._last = Pending([], [], [], ops.fence(), {})
        self._transfers: Transfers | None = None
        self._warm_up()
        if options.tiered:
            mark, widths = fingerprint(folder, runner.files, options, ops, self._probe()), self.pools.widths
            sizes = self.pools.sizes
            tiers = open_tiers(options, mark, sum(size * widths[pool] for pool, size in sizes.items()))
            self._transfers = Transfers(
                Stack(tiers, mark, widths, self.window, self.chunked), self.pools, ops
            )
            log.info(
                "Tiers: %s.", ", ".join(f"{each.label} of {each.capacity / 1e9:.3g} GB" for each in tiers)
            )

    def tier_usage(self) -> dict[str, TierUsage]:
        return self._transfers.stack.usage() if self._transfers else {}

    @memory_errors()
    def submit(self, step: Step) -> Pending:
        batch, chosen, copies = step.batch, [], []
        for order in step.orders:
            if self._transfers and order.action != "copy":
                self._transfers.start(order)
            else:
                self.pools.copy_states(order.source, order.target)
                copies.append(order.id)
        if len(batch.token_ids):
            unknown = batch.token_ids.min() < 0
            sampled = torch.cat([run.on_device for run in self._last.chosen]) if unknown else None
            hidden = self._runner.forward(batch, sampled)
            if step.guides:
                # They need the last step's tokens. The device has this forward pass to go on with while
                # the host waits for those, and computes masks from them.
                self._last.tell_guides()
            chosen = choose(self.ops, self._runner.logits, hidden, step, self.grammars)
        answers = self._transfers.advance(idle=not len(batch.token_ids)) if self._transfers else []
        self._last = Pending(chosen, copies, answers, self.ops.fence(), dict(step.guides))
        return self._last

    def collect(self, pending: Pending) -> StepResult:
        pending.wait()
        pending.tell_guides()
        result = StepResult([], finished_orders=pending.orders, answers=pending.answers)
        for run in pending.chosen:
            result.scores |= run.scores(len(result.tokens))
            result.tokens += run.sound_tokens()
        return result

    def _probe(self) -> bytes:
        """What a fixed prompt leaves in the pools. It shows a change of numerics that nobody declared."""
        if not self.ops.exact:
            return b""
        pools, zero = self.pools.sizes.keys() - {"recurrent"}, np.zeros(1, np.int32)
        slots = np.arange(min(PROBE_TOKENS, *(self.pools.sizes[pool] for pool in pools)), dtype=np.int32)
        for start in range(0, len(slots), self.prefill_tokens):
            self._runner.forward(self._rehearsal(slots, slots[start : start + self.prefill_tokens]))
        written = (self.pools.read(pool, slots if pool in pools else zero) for pool in self.pools.sizes)
        return b"".join(data.numpy().tobytes() for data in written)

    def _rehearsal(self, slots: Ints, positions: Ints) -> Batch:
        """Some positions of a fixed prompt, in slots and a state that nobody holds yet."""
        zero, zeros = np.zeros(1, np.int32), 0 * positions
        tables = dict.fromkeys(self.pools.sizes.keys() - {"recurrent"}, SlotTable(slots, zero, zero))
        tokens = positions % self.config.vocab
        return Batch(tokens, positions, zeros, zero, tables, StateTable(zero, zeros - 1))

    def _warm_up(self) -> None:
        """One token, so that no request waits for a kernel to compile."""
        batch = self._rehearsal(zero := np.zeros(1, np.int32), zero)
        choices = Choices.unpack(Choices.pack())
        self.collect(self.submit(Step(batch, choices)))
        if self.asynchronous:  # Edited rows have kernels of their own.
            self.collect(self.submit(Step(batch, choices, guides={0: LogitsProcessor()})))
