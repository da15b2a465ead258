"""RadixCache beside a dictionary of every cached prefix, through random operations."""

import itertools
import random
from types import SimpleNamespace

import pytest

from radixserve.cache import MatchPrefixParams, RadixCache, RadixKey

CAPACITY = 48


class Naive:
    """A prefix is a tuple: the namespace, then tokens."""

    def __init__(self):
        self.used = {}  # when each cached prefix was last used
        self.requests = []
        self.clock = itertools.count()

    def match(self, path):
        return sum(path[: n + 1] in self.used for n in range(1, len(path)))

    def touch(self, path):
        self.used |= dict.fromkeys((path[: n + 1] for n in range(1, len(path))), next(self.clock))

    def locked(self):
        return {r.path[: n + 1] for r in self.requests for n in range(1, r.held + 1)}

    def available(self):
        return CAPACITY - len(self.used) - sum(r.length - r.held for r in self.requests)

    def evictable(self):
        return len(self.used) - len(self.locked())

    def evict(self, count):
        count = min(count, self.evictable())
        for _ in range(count):
            leaves = self.used.keys() - self.locked() - {path[:-1] for path in self.used}
            del self.used[min(leaves, key=self.used.get)]
        return count


def key(path):
    return RadixKey(path[1:], path[0])


class Pair:
    """Each method does one thing to both, and compares what they answer."""

    def __init__(self, seed):
        self.random, self.cache, self.naive = random.Random(seed), RadixCache(CAPACITY), Naive()
        self.contents = {}  # the prefix that was computed into each slot

    def path(self):
        start = self.random.choice([(None,), ("salt",), *self.naive.used])
        return (*start, *self.random.choices([0, 1, 256], k=self.random.randrange(7)))

    def match(self):
        path = self.path()
        length = self.naive.match(path)
        request = SimpleNamespace(lease=None, path=path, held=length, length=length)
        holds = len(self.naive.requests) < 4 and self.random.random() < 0.7
        result = self.cache.match_prefix(MatchPrefixParams(key(path), request if holds else None))
        assert result.length == length
        assert [self.contents[slot] for slot in result.slots] == [path[: n + 2] for n in range(length)]
        self.naive.touch(path[: length + 1])
        self.naive.requests += [request] * holds

    def probe(self):
        path, before = self.path(), str(self.cache)
        assert self.cache.probe(key(path)) == self.naive.match(path)
        assert str(self.cache) == before

    def compute(self):
        for request in self.some_request():
            length = self.random.randint(request.length, len(request.path) - 1)
            missing = length - request.length - self.naive.available()
            fits = missing <= self.naive.evictable()
            assert self.cache.allocate(request, length) == fits
            if fits:
                self.naive.evict(max(missing, 0))
                for n in range(request.length, length):
                    self.contents[request.lease.slots()[n]] = request.path[: n + 2]
                request.length = length

    def publish(self):
        for request in self.some_request():
            request.held = self.random.randint(request.held, request.length)
            self.cache.publish(request, key(request.path[: request.held + 1]))
            self.naive.touch(request.path[: request.held + 1])

    def release(self):
        for request in self.some_request():
            self.naive.requests = [other for other in self.naive.requests if other is not request]
            self.cache.release(request)
            self.naive.touch(request.path[: request.held + 1])

    def evict(self):
        count = self.random.randrange(6)
        assert self.cache.evict(count) == self.naive.evict(count)

    def drop(self):
        path = self.path()
        doomed = {other for other in self.naive.used if other[: len(path)] == path and len(path) > 1}
        allowed = not doomed & self.naive.locked()
        assert self.cache.drop(key(path)) == allowed
        for other in doomed if allowed else ():
            del self.naive.used[other]

    def flush(self):
        assert self.cache.flush() == (not self.naive.requests)
        if not self.naive.requests:
            self.naive.used.clear()

    def some_request(self):
        return self.random.sample(self.naive.requests, min(1, len(self.naive.requests)))

    def check(self):
        self.cache.check_integrity()
        figures = f"{self.naive.available()} available + {self.naive.evictable()} evictable"
        assert figures in self.cache.available_and_evictable_str()
        assert all(self.cache.probe(key(path)) == len(path) - 1 for path in self.naive.used)
        for r in self.naive.requests:
            assert [self.contents[slot] for slot in r.lease.slots()] == [
                r.path[: n + 2] for n in range(r.length)
            ]


@pytest.mark.parametrize("seed", range(25))
def test_random_operations_agree_with_the_naive_model(seed):
    pair = Pair(seed)
    weights = {
        "match": 20,
        "compute": 40,
        "publish": 30,
        "release": 12,
        "probe": 4,
        "evict": 2,
        "drop": 4,
        "flush": 1,
    }
    for name in pair.random.choices(list(weights), list(weights.values()), k=800):
        getattr(pair, name)()
        pair.check()
