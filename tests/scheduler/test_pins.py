import pytest

from radixserve.cache import RadixKey, pins
from radixserve.scheduler.messages import Flush, Generate, Inspect
from tests.scheduler.rigs import KINDS, Rig, text

SYSTEM = text(0, 100)


class PinRig(Rig):
    def __init__(self, model="full"):
        other = 8 if model == "recurrent" else 300
        super().__init__(500, model=model, window=30, other=other, chunked_prefill_size=100)

    def held(self):
        """Beyond what is pinned."""
        return {pool: max(n - self.cache.usage()[pool].pinned, 0) for pool, n in super().held().items()}

    def flood(self, pools=10):
        self.floods = getattr(self, "floods", 0) + 1000
        self.finish(*(Generate(i, text(self.floods + i, 100), 2) for i in range(5 * pools)))


@pytest.fixture
def clock(monkeypatch):
    now = [0]
    monkeypatch.setattr(pins, "monotonic", lambda: now[0])
    return now


@pytest.mark.parametrize("pinned", [True, False])
@pytest.mark.parametrize("model", KINDS)
def test_a_pinned_prefix_survives_ten_pools_of_other_prompts(model, pinned):
    rig = PinRig(model)
    rig.cached(SYSTEM + text(1, 60), pins={100: 300} if pinned else {})
    rig.flood()
    assert rig.cached(SYSTEM + text(2, 60)) == 100 * pinned


@pytest.mark.parametrize("model", KINDS)
def test_a_pin_ends_unless_it_is_renewed(model, clock):
    rig = PinRig(model)
    for clock[0], seconds in ((0, 300), (200, 300), (250, 10)):  # The last does not shorten it.
        rig.cached(SYSTEM + text(1, 20), pins={100: seconds})
    for clock[0], cached in ((499, 100), (500, 0)):
        rig.flood(3)
        assert rig.cache.probe(RadixKey(SYSTEM)) == cached
    assert not any(pool.pinned for pool in rig.cache.usage().values())


def test_a_place_with_no_state_is_pinned_where_the_match_ended():
    rig = PinRig("recurrent")
    rig.cached(SYSTEM + text(1, 20))
    assert rig.cached(SYSTEM + text(1, 20), pins={100: 300}) == 119
    rig.flood()
    assert rig.cached(SYSTEM + text(1, 20)) == 119


@pytest.mark.parametrize("model", KINDS)
def test_pins_stop_at_a_quarter_of_each_pool_and_earlier_ones_stay(model):
    rig = PinRig(model)
    for i in range(10):
        rig.cached(text(i, 60), pins={50: 300})
    assert all(0 < pool.pinned <= pool.capacity / 4 for pool in rig.cache.usage().values())
    assert rig.send(Inspect(0))[0].counts["refused_pins"] == 8
    rig.flood()
    assert [rig.cache.probe(RadixKey(text(i, 50))) for i in range(3)] == [50, 50, 0]


def test_pins_on_one_path_count_its_tokens_once():
    rig = PinRig()
    rig.cached(SYSTEM + text(1, 30), pins={50: 300, 100: 300, 120: 300})
    assert rig.cache.usage()["full"].pinned == 120


@pytest.mark.parametrize(("prompt", "tokens"), [(430, 1), (300, 130)])
@pytest.mark.parametrize("model", KINDS)
def test_pins_give_way_to_a_request_that_needs_their_room(model, prompt, tokens):
    rig = PinRig(model)
    rig.cached(text(1, 60), pins={50: 3000})
    rig.cached(text(2, 60), pins={50: 300})
    rig.cached(text(3, prompt), tokens)
    assert rig.cache.probe(RadixKey(text(1, 50))) == 50 or model in ("sliding", "chunked")
    assert rig.cache.usage()["full"].pinned <= 50


@pytest.mark.parametrize("model", KINDS)
def test_a_flush_ends_pins(model):
    rig = PinRig(model)
    rig.cached(SYSTEM + text(1, 20), pins={100: 300})
    assert rig.send(Flush(0))[0].flushed
    assert all(pool.available == pool.capacity for pool in rig.cache.usage().values())
