"""What is particular to models with sliding or chunked layers."""

import pytest

from radixserve.scheduler.messages import Generate
from tests.scheduler.rigs import Rig, answer, text

both = pytest.mark.parametrize("model", ["sliding", "chunked"])


@both
@pytest.mark.parametrize("disabled", [False, True])
@pytest.mark.parametrize("overlap", [False, True])
def test_a_long_context_holds_no_more_window_slots_than_a_short_one(model, disabled, overlap):
    options = {"chunked_prefill_size": 20, "disable_radix_cache": disabled}
    rig, most = Rig(model=model, window=16, overlap=overlap, **options), 0
    rig.send(request := Generate(0, text(0, 300), 200))
    while rig.scheduler.busy:
        rig.step()
        most = max(most, rig.held()["window"])
    assert most < 16 + 20 and rig.tokens(0) == answer(request)


@both
def test_while_there_is_room_a_request_branches_at_any_token(model):
    rig = Rig(model=model)
    rig.cached(text(0, 700))
    assert [rig.cached([*text(0, n), 0, 0]) for n in (500, 1, 63, 64, 65, 321)] == [500, 1, 63, 64, 65, 321]


def test_under_pressure_the_windows_at_branches_and_ends_stay():
    rig, system = Rig(model="sliding", other=500, chunked_prefill_size=50), text(0, 500)
    rig.cached(system + text(1, 200), boundaries=[500])
    rig.cached(text(2, 900))
    assert rig.cached(system + text(3, 200)) == 500
    assert rig.cached(system + text(1, 200)) == 699


def test_a_match_falls_back_to_the_last_whole_window_and_then_keeps_its_own():
    rig = Rig(model="sliding", other=400, chunked_prefill_size=50)
    rig.cached(text(0, 700), boundaries=[200])
    rig.cached(text(1, 900))
    assert rig.cached([*text(0, 450), 0, 0]) == 200
    assert rig.cached([*text(0, 199), 0, 0]) == 0
    rig.cached(text(2, 300))
    assert rig.cached([*text(0, 450), 1, 1]) == 450


def test_a_chunked_match_falls_back_no_further_than_its_chunk():
    rig = Rig(model="chunked", other=300, chunked_prefill_size=50)
    rig.cached(text(0, 700))
    rig.cached(text(1, 900))
    assert rig.cached([*text(0, 450), 0, 0]) == 448


@both
def test_long_requests_split_and_evict_a_prefix_that_another_is_using(model):
    rig = Rig(900, model=model, other=300, chunked_prefill_size=50)
    requests = [Generate(0, text(0, 300), 150)]
    requests += [Generate(i, text(0, 300 - 40 * i) + text(i, 300), 5) for i in range(1, 7)]
    for request in requests:
        rig.send(request)
        for _ in range(9):
            rig.step()
    rig.finish()
    assert [rig.tokens(request.id) for request in requests] == list(map(answer, requests))
