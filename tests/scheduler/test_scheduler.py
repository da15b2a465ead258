"""The scheduler and real caches, over an engine that checks every slot it is asked to read."""

import logging
import random
import zlib

import pytest

from radixserve.cache import ChunkCache, RadixCache
from radixserve.engine.step import SAMPLE, StepResult, TokenScore
from radixserve.scheduler import queue, stats
from radixserve.scheduler.messages import Abort, Flush, Flushed, Generate
from radixserve.scheduler.options import Options
from radixserve.scheduler.scheduler import Scheduler


def next_token(tokens):
    return zlib.crc32(bytes(tokens)) % 4


def answer(request):
    tokens = list(request.prompt)
    for _ in range(request.max_tokens):
        tokens.append(next_token(tokens))
        if tokens[-1] in request.stop_ids:
            break
    return tokens[len(request.prompt) :]


class CheckingEngine:
    """A slot holds the whole prefix that it was computed from."""

    def __init__(self, asynchronous, prefill_tokens):
        self.asynchronous, self.prefill_tokens = asynchronous, prefill_tokens
        self.slots, self.last, self.steps = {}, [], []

    @property
    def computed(self):
        return sum(len(batch.token_ids) for batch in self.steps)

    def submit(self, step):
        for order in step.orders:
            self.slots |= {to: self.slots[at] for at, to in zip(order.source, order.target, strict=True)}
        batch, prefixes = step.batch, []
        self.steps.append(batch)
        table = batch.tables["full"]
        lengths = dict(zip(batch.sequences, batch.positions + 1, strict=True)).values()
        rows = [table.slots[start : start + n] for start, n in zip(table.starts, lengths, strict=True)]
        for token, position, sequence in zip(batch.token_ids, batch.positions, batch.sequences, strict=True):
            before = self.slots[rows[sequence][position - 1]] if position else b""
            prefixes.append(before + bytes([token if token >= 0 else self.last[-1 - token]]))
            self.slots[rows[sequence][position]] = prefixes[-1]
        for s, row in enumerate(rows):
            whole = self.slots[row[-1]]
            assert [self.slots[slot] for slot in row] == [whole[: n + 1] for n in range(len(row))]
            assert table.shared[s] == (len(set(row) & set(rows[s - 1])) if s else 0)
            # Sorting is right if no earlier sequence shares more than the neighbour does.
            assert all(len(set(row) & set(other)) <= table.shared[s] for other in rows[:s])
        outputs = list(zip(batch.outputs, step.choices.targets.tolist(), strict=True))
        self.last = [next_token(prefixes[row]) if target == SAMPLE else target for row, target in outputs]
        scores = {i: TokenScore(-len(prefixes[row]), []) for i, (row, _) in enumerate(outputs)}
        return StepResult(self.last, scores, [order.id for order in step.orders])

    def collect(self, pending):
        return pending


class Rig:
    def __init__(self, capacity=10_000, kind=RadixCache, overlap=False, **options):
        options = Options(**options)
        self.engine = CheckingEngine(overlap, options.prefill_tokens or 256)
        self.cache, self.capacity, self.outputs = kind(capacity), capacity, []
        self.scheduler = Scheduler(self.engine, self.cache, ["full"], options)

    def send(self, *commands):
        return [reply for command in commands for reply in self.scheduler.handle(command)]

    def step(self):
        self.outputs += self.scheduler.step()
        self.cache.check_integrity()

    def finish(self, *commands):
        self.send(*commands)
        for _ in range(5000):
            if not self.scheduler.busy:
                break
            self.step()
        assert not self.scheduler.busy
        assert self.cache.room() == self.capacity

    def of(self, request_id):
        return [output for output in self.outputs if output.id == request_id]

    def tokens(self, request_id):
        return [token for output in self.of(request_id) for token in output.tokens]

    def finished(self):
        return [output.id for output in self.outputs if output.finish]


def text(seed, length):
    return random.Random(seed).choices(range(4, 250), k=length)


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("seed", range(30))
def test_random_traffic_gets_right_answers_and_returns_every_slot(seed, overlap):
    rng = random.Random(seed)
    rig = Rig(
        rng.choice([100, 160, 1000]),
        rng.choice([RadixCache, RadixCache, ChunkCache]),
        overlap,
        chunked_prefill_size=rng.choice([1, 7, 64]),
        max_running_requests=rng.choice([2, 16]),
        schedule_policy=rng.choice(["lpm", "fcfs"]),
    )
    requests, aborted, history = [], set(), [[]]
    for i in range(40):
        prompt = rng.choice(history)[: rng.randrange(40)] + rng.choices(range(4), k=rng.randint(1, 12))
        request = Generate(i, prompt, rng.choice([0, 1, 9, 48]), stop_ids=rng.choice([[], [], [3]]))
        request.namespace, request.stream = rng.choice([None, None, "a"]), rng.random() < 0.5
        request.score_prompt, request.top_logprobs = rng.random() < 0.2, 0
        requests.append(request)
        history.append(prompt + answer(request))
        rig.send(request)
        for _ in range(rng.choice([0, 0, 1, 6])):
            rig.step()
        if rng.random() < 0.2:
            aborted.add(victim := rng.randint(max(i - 3, 0), i))
            rig.send(Abort(victim))
    rig.finish()
    for request in (request for request in requests if request.id not in aborted):
        assert rig.tokens(request.id) == answer(request)
        assert rig.finished().count(request.id) == 1
        scored = [-score.logprob for score in rig.of(request.id)[0].prompt_scores]
        assert scored == list(range(1, len(request.prompt))) * request.score_prompt


@pytest.mark.parametrize("length", [1, 31, 32, 33, 63, 64, 65])
def test_a_resent_prompt_computes_only_its_last_token(length):
    rig = Rig(chunked_prefill_size=32)
    rig.finish(Generate(0, text(0, length), 3))
    assert rig.engine.computed == length + 2
    rig.finish(Generate(1, text(0, length), 3))
    assert rig.engine.computed == length + 2 + 3
    assert (rig.of(1)[0].cached_tokens, rig.tokens(1)) == (length - 1, rig.tokens(0))


@pytest.mark.parametrize("policy", ["lpm", "fcfs"])
@pytest.mark.parametrize("chunk", [100, 4096])
def test_a_prefix_that_waiting_requests_share_is_computed_once(policy, chunk):
    rig = Rig(schedule_policy=policy, chunked_prefill_size=chunk)
    rig.finish(*(Generate(i, text(0, 1000) + text(i % 2 + 1, 50) + [i] * 10, 1) for i in range(8)))
    assert rig.engine.computed == 1000 + 2 * 50 + 8 * 10


def test_without_the_cache_nobody_waits_for_a_shared_prefix():
    rig = Rig(kind=ChunkCache)
    rig.finish(*(Generate(i, text(0, 50), 1) for i in range(4)))
    assert [len(batch.token_ids) for batch in rig.engine.steps] == [200]


def test_decoding_goes_on_during_a_long_prefill():
    rig = Rig(chunked_prefill_size=50)
    rig.send(Generate(0, [1], 100))
    rig.step()
    rig.send(Generate(1, text(0, 200), 1))
    for _ in range(4):
        rig.step()
    assert [len(batch.token_ids) for batch in rig.engine.steps] == [1, 51, 51, 51, 51]
    assert (len(rig.tokens(0)), rig.finished()) == (5, [1])


@pytest.mark.parametrize(("policy", "order"), [("lpm", [0, 3, 2, 1]), ("fcfs", [0, 1, 2, 3])])
def test_the_policy_orders_the_queue(policy, order):
    rig = Rig(schedule_policy=policy, max_running_requests=1)
    rig.finish(Generate(0, text(0, 90), 1))
    rig.finish(Generate(1, text(1, 90), 1), Generate(2, text(0, 40), 1), Generate(3, text(0, 90), 1))
    assert rig.finished() == order


def test_endless_cache_hits_do_not_starve_a_cold_request():
    rig = Rig(max_running_requests=1)
    rig.finish(Generate(0, text(0, 200), 1))
    rig.send(Generate(1, text(1, 200), 1))
    for i in range(2, 40):
        rig.send(Generate(i, text(0, 200), 1))
        rig.step()
    assert 5 < rig.finished().index(1) < 20


def test_a_preempted_request_keeps_what_is_not_evicted():
    rig, requests = Rig(150), [Generate(i, text(i, 40), 45) for i in range(2)]
    rig.send(*requests)
    while not rig.scheduler.queue or not rig.outputs:
        rig.step()
    assert [request.spec.id for request in rig.scheduler.running] == [0]
    rig.finish()
    assert [rig.tokens(i) for i in range(2)] == [answer(request) for request in requests]
    evicted = 2 * 84 - 150 - (84 - 75)
    assert rig.engine.computed == 2 * 84 + evicted


@pytest.mark.parametrize(("steps", "kept"), [(0, 0), (2, 40), (7, 99)])
def test_abort_returns_every_slot_and_keeps_the_work(steps, kept):
    rig, request = Rig(chunked_prefill_size=20), Generate(1, text(0, 100), 10)
    rig.send(Generate(0, request.prompt, 10))
    for _ in range(steps):
        rig.step()
    rig.finish(Abort(0))
    rig.finish(request)
    assert (rig.of(1)[0].cached_tokens, rig.tokens(1)) == (kept, answer(request))


def test_flush_is_refused_while_busy():
    rig = Rig()
    assert rig.send(Generate(0, text(0, 30), 5), Flush(7)) == [Flushed(7, False)]
    rig.finish()
    assert rig.send(Flush(8)) == [Flushed(8, True)]
    rig.finish(Generate(1, text(0, 30), 5))
    assert rig.of(1)[0].cached_tokens == 0


class CopyingCache(RadixCache):
    """Has the last matched token copied, as a cache of states has its state copied."""

    def match_prefix(self, params):
        found = super().match_prefix(type(params)(params.key))
        if not found.length:
            return super().match_prefix(params)
        shorter = type(params.key)(params.key.token_ids[: found.length - 1])
        super().match_prefix(type(params)(shorter, params.req))
        self.allocate(params.req, found.length)
        self._order_copy(params.req.lease, "full", found.slots[-1:], params.req.lease.slots()[-1:])
        return found


def test_a_request_waits_for_its_order_and_an_abort_frees_nothing_before_it_is_done():
    rig, request = Rig(kind=CopyingCache), Generate(1, text(0, 30), 5)
    rig.finish(Generate(0, request.prompt, 1))
    rig.finish(request)
    assert [len(batch.token_ids) for batch in rig.engine.steps[:3]] == [30, 0, 1]
    assert rig.tokens(1) == answer(request)

    rig = Rig(kind=CopyingCache, overlap=True)
    rig.finish(Generate(0, request.prompt, 1))
    rig.send(request)
    rig.step()
    rig.send(Abort(1))
    assert rig.cache.room() == rig.capacity - 29
    rig.finish()


def test_a_resumed_request_waits_for_its_order_too():
    rig, request = Rig(kind=CopyingCache, overlap=True), Generate(1, text(0, 30), 9)
    rig.finish(Generate(0, request.prompt, 4))
    rig.send(Generate(1, request.prompt, 9, output=rig.tokens(0)))
    rig.engine.steps.clear()
    rig.step()
    rig.step()
    assert rig.engine.computed == 0
    rig.finish()
    assert rig.tokens(0) + rig.tokens(1) == answer(request)


@pytest.mark.parametrize(("disabled", "submitted"), [(False, 2), (True, 1)])
def test_with_overlap_the_next_step_is_submitted_before_a_token_is_read(disabled, submitted):
    rig = Rig(overlap=True, disable_overlap_schedule=disabled)
    rig.send(Generate(0, text(0, 5), 9))
    while not rig.outputs:
        rig.step()
    assert len(rig.engine.steps) == submitted


def test_a_stop_token_seen_a_step_late_costs_that_step_and_nothing_else():
    rig, request = Rig(overlap=True), Generate(0, text(0, 30), 99, stop_ids=[3])
    rig.send(request)
    while not rig.finished():
        rig.step()
    written = answer(request)
    assert rig.engine.computed == 30 + len(written) and rig.cache.room() == rig.capacity
    # The next request takes the slot that the wasted step is still writing.
    following = Generate(1, [*request.prompt, *written, 7], 5)
    rig.finish(following)
    assert (rig.tokens(0), rig.tokens(1)) == (written, answer(following))
    assert rig.of(1)[0].cached_tokens == 30 + len(written) - 1


def test_a_step_in_flight_for_a_finished_request_does_not_refuse_a_flush():
    rig = Rig(overlap=True)
    rig.send(Generate(0, text(0, 30), 99))
    rig.step()
    assert rig.send(Abort(0), Flush(1)) == [Flushed(1, True)]
    rig.finish()
    assert not rig.outputs


def test_a_long_queue_learns_of_a_prefix_that_was_cached_after_it_arrived():
    rig = Rig(max_running_requests=1)
    cold = [Generate(i, text(i, 20), 1) for i in range(1, 200)]
    rig.finish(Generate(0, text(0, 90), 1), *cold, Generate(200, text(0, 90), 1))
    assert rig.finished().index(200) <= 200 / queue.REFRESHED + 1


def test_the_log_line_has_throughput_hit_rate_and_pools(caplog, monkeypatch):
    rig = Rig(100)
    rig.finish(Generate(0, text(0, 30), 1))
    monkeypatch.setattr(stats, "INTERVAL", 0)
    with caplog.at_level(logging.INFO, "radixserve"):
        rig.finish(Generate(1, text(0, 30) + text(1, 20), 1))
    assert "tokens/s; hit rate 37.5%; full pool: 50 available + 50 evictable of 100" in caplog.text
