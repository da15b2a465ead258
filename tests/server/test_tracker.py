"""Resuming and blaming, against a real scheduler that is replaced at random."""

import asyncio
import random

import pytest

from radixserve.errors import RequestFailed
from radixserve.scheduler.messages import Generate, Output
from radixserve.server import tracker as module
from radixserve.server.tracker import ReplyQueue, RequestTracker
from tests.scheduler.rigs import Rig, answer, text


def unread(queue):
    return asyncio.run(queue.take()) if queue._filled.is_set() else []


@pytest.mark.parametrize("seed", range(30))
def test_only_the_culprit_fails_and_all_others_get_their_very_tokens(seed, monkeypatch):
    monkeypatch.setattr(module, "MAX_UNREAD", 5)
    rng, tracker = random.Random(seed), RequestTracker()
    requests = [Generate(i, text(i % 3, 9 + i), rng.randint(1, 60), stream=i % 2 == 0) for i in range(12)]
    culprit, queues = rng.choice(requests), [ReplyQueue() for _ in requests]
    fatal = len(culprit.prompt) + rng.randrange(culprit.max_tokens)  # its length, as it crashes
    for request, queue in zip(requests, queues, strict=True):
        tracker.open([request], queue)
    rig, crashes, got, failed = (
        Rig(max_running_requests=5),
        0,
        {request.id: [] for request in requests},
        set(),
    )
    while tracker.requests or any(queues[i]._replies for i in got):
        outputs = rig.send(*tracker.outgoing(10_000))
        if any(
            each.spec.id == culprit.id and len(each.tokens) >= fatal for each in rig.scheduler.planner.running
        ):
            rig, crashes = Rig(max_running_requests=5), crashes + 1
            tracker.crashed()
            continue
        stepped = rig.scheduler.step()
        if any(
            each.id == culprit.id and len(culprit.prompt) + so_far(tracker, each) > fatal for each in stepped
        ):
            rig, crashes = Rig(max_running_requests=5), crashes + 1
            tracker.crashed()
            continue
        for output in outputs + stepped:
            tracker.record(output)
        for i in rng.sample(range(12), 1):
            try:
                got[i] += unread(queues[i])
            except RequestFailed:
                failed.add(i)
            tracker.unpause(queues[i])
    assert isinstance(queues[culprit.id]._error, RequestFailed) and failed <= {culprit.id}
    assert 3 <= crashes <= 5 and tracker.weight == 0
    for request in requests:
        if request is not culprit:
            assert [token for output in got[request.id] for token in output.tokens] == answer(request)
            assert [output.finish for output in got[request.id] if output.finish] == ["length"]
            assert len({output.cached_tokens for output in got[request.id]}) == 1


def so_far(tracker, output):
    return len(tracker.requests[output.id].output) + len(output.tokens)


def test_a_smaller_pool_shortens_or_fails_what_no_longer_fits():
    tracker, queue = RequestTracker(), ReplyQueue()
    tracker.open([Generate(0, [1] * 10, 100), Generate(1, [1] * 50, 100)], queue)
    tracker.outgoing(1000)
    tracker.record(Output(0, tokens=[7, 8]))
    tracker.crashed()
    assert tracker.outgoing(40) == [Generate(0, [1] * 10, 30, [7, 8], group=0)]
    assert list(tracker.requests) == [0] and "too little memory" in str(queue._error)


def test_a_request_can_be_cut_short_while_there_is_no_scheduler():
    tracker, queue = RequestTracker(), ReplyQueue()
    tracker.open([Generate(0, [1], 100), Generate(1, [1], 100)], queue)
    tracker.outgoing(1000)
    tracker.cut_short(0)
    tracker.crashed()
    tracker.cut_short(1)
    assert unread(queue) == [Output(0, finish="abort"), Output(1, finish="abort")]
    assert tracker.outgoing(1000) == [] and not tracker.requests
