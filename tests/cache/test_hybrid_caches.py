"""The window and state caches on their own."""

import itertools
import random
import sys
from types import SimpleNamespace

import numpy as np
import pytest

from radixserve.cache import MambaRadixCache, MatchPrefixParams, RadixCache, RadixKey, SWARadixCache

KINDS = {
    "full": RadixCache,
    "window": lambda slots: SWARadixCache({"full": slots, "window": slots // 2}, 8),
    "recurrent": lambda slots: MambaRadixCache({"full": slots, "recurrent": slots // 8}),
    "mixed": lambda slots: RadixCache({"full": slots, "window": slots // 2, "recurrent": slots // 8}, 8),
}
ONE_KIND_EACH = ["full", "window", "recurrent"]  # Costs add up over pools, so tests of scale need no mix.


def start(cache, tokens, cow_mamba=True):
    request = SimpleNamespace(lease=None)
    cache.match_prefix(MatchPrefixParams(RadixKey(tokens), request, cow_mamba))
    return request


def insert(cache, tokens, returns=()):
    request, key = start(cache, tokens), RadixKey(tokens)
    span = range(request.lease.length, len(tokens))
    assert cache.allocate(request, len(tokens))
    saves = cache.mark(request, key, span, returns, [])
    cache.publish(request, key)
    cache.release(request)
    cache.take_orders()
    return dict(saves)


@pytest.mark.parametrize("kind", ONE_KIND_EACH)
def test_5000_prompts_that_each_extend_the_last_are_matched_evicted_and_flushed(kind):
    cache, tokens = KINDS[kind](6000), np.arange(5000, dtype=np.int32)
    empty = cache.available_and_evictable_str()
    for length in range(1, 5001):
        insert(cache, tokens[:length])
    assert cache.match_prefix(MatchPrefixParams(RadixKey(tokens))).length == 5000
    assert cache.evict(1000) == 1000 and cache.probe(RadixKey(tokens)) in range(3900, 4001)
    cache.check_integrity()
    assert cache.flush() and cache.available_and_evictable_str() == empty
    cache.check_integrity()


@pytest.mark.parametrize("kind", ONE_KIND_EACH)
def test_evicting_from_many_leaves_takes_no_more_calls_than_from_few(kind):
    def calls(leaves):
        cache, fresh, count = KINDS[kind](2 * leaves), itertools.count(), itertools.count()
        for _ in range(leaves):
            insert(cache, [next(fresh), 0])
        sys.setprofile(lambda *_: next(count))
        try:
            for _ in range(300):
                insert(cache, [next(fresh), 0])
        finally:
            sys.setprofile(None)
        return next(count)

    assert calls(50_000) < 1.1 * calls(1000)


@pytest.mark.parametrize("chunked", [False, True])
@pytest.mark.parametrize("window", [1, 2, 7])
def test_a_match_is_the_longest_prefix_whose_window_is_whole(window, chunked):
    rng, tokens = random.Random(window), list(range(60))
    for _ in range(30):
        cache = SWARadixCache({"full": 60, "window": 60}, window, chunked)
        insert(cache, tokens)
        slots = cache.match_prefix(MatchPrefixParams(RadixKey(tokens))).slots
        gone = set(rng.sample(tokens, rng.randrange(30)))
        cache._coordinator.resume_point_pools[0]._lru.forget(slots[list(gone)])
        oldest = [n // window * window if chunked else max(n + 1 - window, 0) for n in range(61)]
        for length in range(61):
            expected = max(n for n in range(length + 1) if gone.isdisjoint(range(oldest[n], n)))
            assert cache.probe(RadixKey(tokens[:length])) == expected
        assert start(cache, tokens).lease.length == expected
        cache.check_integrity()


@pytest.mark.parametrize("kind", KINDS)
def test_a_flush_without_tiers_leaves_the_caller_no_orders(kind):
    insert(cache := KINDS[kind](80), list(range(20)))
    assert cache.flush() and cache.take_orders() == []


def test_each_kind_reports_its_own_pools():
    reports = []
    for kind in ("window", "recurrent"):
        insert(cache := KINDS[kind](80), list(range(20)))
        start(cache, list(range(20)))
        reports.append(cache.available_and_evictable_str())
    assert reports == [
        "full pool: 60 available + 0 evictable of 80; window pool: 20 available + 13 evictable of 40",
        "full pool: 60 available + 0 evictable of 80; recurrent pool: 8 available + 1 evictable of 10",
    ]


@pytest.mark.parametrize("cow_mamba", [True, False])
def test_a_state_is_copied_on_a_match_or_else_before_the_first_new_token(cow_mamba):
    cache = KINDS["recurrent"](80)
    saved = insert(cache, list(range(20)), [10])[10]
    request = start(cache, list(range(15)), cow_mamba)
    orders = cache.take_orders()
    assert (request.lease.length, len(orders)) == (10, cow_mamba)
    assert cache.allocate(request, 15)
    (order,) = orders + cache.take_orders()
    assert (order.pool, order.source, order.target) == ("recurrent", saved, request.lease.slots("recurrent"))
    assert order.source != order.target and cache.probe(RadixKey(range(15))) == 10
    cache.finish_order(order.id)
    cache.check_integrity()


def test_a_state_that_may_be_ahead_of_the_published_tokens_is_not_kept():
    cache = KINDS["recurrent"](80)
    request = start(cache, [])
    cache.allocate(request, 11)
    cache.publish(request, RadixKey(range(10)))
    cache.release(request)
    assert cache.probe(RadixKey(range(11))) == 0


def resume_points(cache, tokens):
    return sorted({cache.probe(RadixKey(tokens[:n])) for n in range(len(tokens) + 1)})


def test_eviction_thins_a_path_evenly():
    cache, tokens = MambaRadixCache({"full": 400, "recurrent": 32}), list(range(320))
    insert(cache, tokens, range(10, 320, 10))
    for left, widest in ((16, 20), (8, 40), (4, 80)):
        while len(resume_points(cache, tokens)) > 1 + left:
            assert cache.allocate(start(cache, []), 1)
        assert resume_points(cache, tokens) == list(range(0, 321, widest))


def test_a_match_refreshes_only_the_state_that_it_uses():
    cache, tokens = MambaRadixCache({"full": 4000, "recurrent": 8}), list(range(30))
    insert(cache, tokens, [10, 20])
    for i in range(1, 60):
        insert(cache, [1000 + i] * 10)
        cache.match_prefix(MatchPrefixParams(RadixKey(tokens[:25])))
    assert resume_points(cache, tokens) == [0, 20]


def test_pools_that_cannot_work_are_refused():
    with pytest.raises(ValueError, match="two states"):
        MambaRadixCache({"full": 9, "recurrent": 1})
    with pytest.raises(ValueError, match="at least one token"):
        SWARadixCache({"full": 9, "window": 9}, 0)
    with pytest.raises(ValueError, match=r"pools \['full', 'window'\], not \['full'\]"):
        SWARadixCache({"full": 9}, 4)
