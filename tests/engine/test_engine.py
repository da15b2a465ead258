import numpy as np

from radixserve.cache import Order
from radixserve.engine.sampler import random_draws
from radixserve.scheduler.batching import build_step
from radixserve.scheduler.messages import Generate
from radixserve.scheduler.options import Options
from radixserve.scheduler.startup import start_scheduler


def start(folder, *requests):
    scheduler, _ = start_scheduler(str(folder), folder, Options(chunked_prefill_size=32))
    for request in requests:
        scheduler.handle(request)
    return scheduler


def tokens_of(scheduler):
    outputs = []
    while scheduler.busy:
        outputs += scheduler.step()
    return sorted(((o.id, token) for o in outputs for token in o.tokens), key=lambda pair: pair[0])


def test_a_step_submitted_early_reads_its_tokens_from_the_engine(tiny):
    requests = [Generate(i, list(range(i, 9 * i + 3)), 20 - i, temperature=1, seed=i) for i in range(8)]
    early, outputs = start(tiny(), *requests), []
    works, pending = early.submit()
    while early.busy:
        following = early.submit()
        outputs += early.advance(works, early.engine.collect(pending))
        works, pending = following
    tokens = sorted(((o.id, token) for o in outputs for token in o.tokens), key=lambda pair: pair[0])
    assert tokens == tokens_of(start(tiny(), *requests))


def test_a_resumed_request_goes_on_with_the_tokens_it_would_have_had(tiny):
    whole = tokens_of(start(tiny(), Generate(0, [5, 6, 7], 30, temperature=1, seed=9)))
    resumed = Generate(0, [5, 6, 7], 30, output=[token for _, token in whole[:11]], temperature=1, seed=9)
    assert tokens_of(start(tiny(), resumed)) == whole[11:]


def test_a_copy_order_moves_every_layers_slots(tiny):
    scheduler = start(tiny(), Generate(0, [5, 6, 7], 1))
    tokens_of(scheduler)
    engine, order = scheduler.engine, Order(4, "copy", "full", np.int32([2]), np.int32([50]))
    assert engine.collect(engine.submit(build_step([], ["full"], [order]))).finished_orders == [4]
    for layer in engine.pools._layers:
        assert layer.store[0, :, 2].any() and layer.store[0, :, 50].equal(layer.store[0, :, 2])


def test_draws_are_uniform_across_positions_and_across_seeds():
    counting = np.arange(100_000)
    for seeds, positions in ((counting, 0 * counting), (0 * counting, counting)):
        draws = random_draws(seeds.astype(np.uint64), positions.astype(np.int32))
        assert np.abs(np.sort(draws) - counting / len(counting)).max() < 0.006
        assert abs(np.corrcoef(draws[1:], draws[:-1])[0, 1]) < 0.012
