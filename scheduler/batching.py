"""Lays a planned step out as flat arrays."""

from bisect import bisect
from collections.abc import Sequence
from operator import attrgetter

import numpy as np

from radixserve.cache import BasePrefixCache, Order
from radixserve.cache.lease import STATE_POOL
from radixserve.engine.logits_processor import LogitsProcessor
from radixserve.engine.step import Choices, Step
from radixserve.ops.batch import Batch, Ints, SlotTable, StateTable
from radixserve.prefix import common_tokens
from radixserve.scheduler.planner import Work
from radixserve.scheduler.request import Request


def _ints(values: list[int]) -> Ints:
    return np.fromiter(values, np.int32, len(values))


def _states(works: list[Work], tokens: int) -> StateTable:
    saves, first = np.full(tokens, -1, np.int32), 0
    for work in works:
        for length, state in work.saves:
            saves[first + length - 1 - work.start] = state
        first += work.end - work.start
    return StateTable(_ints([work.lease.slots(STATE_POOL)[0] for work in works]), saves)


class Batcher:
    """Few requests join or leave from one step to the next, so it keeps the order of those that stay."""

    def __init__(self, cache: BasePrefixCache, pools: Sequence[str]) -> None:
        self._cache, self._pools = cache, [pool for pool in pools if pool != STATE_POOL]
        self._recurrent = STATE_POOL in pools
        self._order: list[Request] = []
        self._shared = [0]  # the slots that each has in common with the one before, and a last 0

    def build(self, works: list[Work], orders: Sequence[Order]) -> Step:
        """Gives each work its output row."""
        works = self._arrange(works)
        token_ids: list[int] = []
        outputs: list[int] = []
        choices: list[bytes] = []
        guides: dict[int, LogitsProcessor] = {}
        for work in works:
            request = work.request
            if not work.decodes:
                offset = len(token_ids) - work.start
                token_ids += request.tokens[work.start : work.end]
                for position in work.scoring:
                    outputs.append(offset + position)
                    choices.append(Choices.pack(request.tokens[position + 1], request.spec.top_logprobs))
            elif work.end > len(request.tokens):  # still in the engine
                token_ids.append(-1 - request.sampled_row)
            else:
                token_ids.append(request.tokens[work.start])
            work.row = len(outputs)
            if work.samples:
                request.sampled_row = work.row
                outputs.append(len(token_ids) - 1)
                choices.append(request.choice)
                if request.guide:
                    guides[work.row] = request.guide

        ends = _ints([work.end for work in works])
        counts = ends - _ints([work.start for work in works])
        sequences = np.repeat(np.arange(len(works), dtype=np.int32), counts)
        positions = (
            np.arange(len(token_ids), dtype=np.int32) + (ends - counts.cumsum(dtype=np.int32))[sequences]
        )
        starts, shared = _ints([work.lease.start for work in works]), _ints(self._shared[:-1])
        tables = {pool: SlotTable(self._cache.slot_table(pool), starts, shared) for pool in self._pools}
        states = _states(works, len(token_ids)) if self._recurrent else None
        batch = Batch(_ints(token_ids), positions, sequences, _ints(outputs), tables, states)
        return Step(batch, Choices.unpack(b"".join(choices)), orders, guides)

    def _arrange(self, works: list[Work]) -> list[Work]:
        """Sort by slots, which makes neighbours of those that share a prefix, and find what they share."""
        work_of, order, shared = {work.request: work for work in works}, self._order, self._shared
        for i in reversed([i for i, r in enumerate(order) if not r.placed or r not in work_of]):
            order.pop(i).placed = False
            shared[i : i + 2] = [min(shared[i : i + 2])]
        for request in [request for request in work_of if not request.placed]:
            slots, request.placed = request.neighbourhood, True
            i = bisect(order, slots, key=attrgetter("neighbourhood"))
            before = common_tokens(order[i - 1].neighbourhood, slots) if i else 0
            after = common_tokens(slots, order[i].neighbourhood) if i < len(order) else 0
            order.insert(i, request)
            shared[i : i + 1] = before, after
        return [work_of[request] for request in order]
