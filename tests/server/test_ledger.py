"""Resuming and blaming, against a real scheduler that is replaced at random."""

import asyncio
import random

import pytest

from radixserve.errors import RequestFailed
from radixserve.scheduler.messages import Generate, Output
from radixserve.server import ledger as module
from radixserve.server.ledger import Inbox, Ledger
from tests.scheduler.rigs import Rig, answer, text


def unread(inbox):
    return asyncio.run(inbox.take()) if inbox._filled.is_set() else []


@pytest.mark.parametrize("seed", range(30))
def test_only_the_culprit_fails_and_all_others_get_their_very_tokens(seed, monkeypatch):
    monkeypatch.setattr(module, "MAX_UNREAD", 5)
    rng, ledger = random.Random(seed), Ledger()
    requests = [Generate(i, text(i % 3, 9 + i), rng.randint(1, 60), stream=i % 2 == 0) for i in range(12)]
    culprit, inboxes = rng.choice(requests), [Inbox() for _ in requests]
    fatal = len(culprit.prompt) + rng.randrange(culprit.max_tokens)  # its length, as it crashes
    for request, inbox in zip(requests, inboxes, strict=True):
        ledger.open([request], inbox)
    rig, crashes, got, failed = (
        Rig(max_running_requests=5),
        0,
        {request.id: [] for request in requests},
        set(),
    )
    while ledger.tickets or any(inboxes[i]._replies for i in got):
        outputs = rig.send(*ledger.outgoing(10_000))
        if any(each.spec.id == culprit.id and len(each.tokens) >= fatal for each in rig.scheduler.running):
            rig, crashes = Rig(max_running_requests=5), crashes + 1
            ledger.crashed()
            continue
        stepped = rig.scheduler.step()
        if any(
            each.id == culprit.id and len(culprit.prompt) + so_far(ledger, each) > fatal for each in stepped
        ):
            rig, crashes = Rig(max_running_requests=5), crashes + 1
            ledger.crashed()
            continue
        for output in outputs + stepped:
            ledger.record(output)
        for i in rng.sample(range(12), 1):
            try:
                got[i] += unread(inboxes[i])
            except RequestFailed:
                failed.add(i)
            ledger.unpause(inboxes[i])
    assert isinstance(inboxes[culprit.id]._error, RequestFailed) and failed <= {culprit.id}
    assert 3 <= crashes <= 5 and ledger.weight == 0
    for request in requests:
        if request is not culprit:
            assert [token for output in got[request.id] for token in output.tokens] == answer(request)
            assert [output.finish for output in got[request.id] if output.finish] == ["length"]
            assert len({output.cached_tokens for output in got[request.id]}) == 1


def so_far(ledger, output):
    return len(ledger.tickets[output.id].output) + len(output.tokens)


def test_a_smaller_pool_shortens_or_fails_what_no_longer_fits():
    ledger, inbox = Ledger(), Inbox()
    ledger.open([Generate(0, [1] * 10, 100), Generate(1, [1] * 50, 100)], inbox)
    ledger.outgoing(1000)
    ledger.record(Output(0, tokens=[7, 8]))
    ledger.crashed()
    assert ledger.outgoing(40) == [Generate(0, [1] * 10, 30, [7, 8])]
    assert list(ledger.tickets) == [0] and "too little memory" in str(inbox._error)


def test_a_request_can_be_cut_short_while_there_is_no_scheduler():
    ledger, inbox = Ledger(), Inbox()
    ledger.open([Generate(0, [1], 100), Generate(1, [1], 100)], inbox)
    ledger.outgoing(1000)
    ledger.cut_short(0)
    ledger.crashed()
    ledger.cut_short(1)
    assert unread(inbox) == [Output(0, finish="abort"), Output(1, finish="abort")]
    assert ledger.outgoing(1000) == [] and not ledger.tickets
