"""What is particular to models with recurrent layers: where states are saved, and which stay."""

import random

import pytest

from radixserve.cache.pools.state import STRIDE
from radixserve.scheduler.messages import Generate
from tests.scheduler.rigs import Rig, answer, text


def rig_of(states=100, **options):
    return Rig(20_000, model="recurrent", other=states, **options)


def test_every_later_question_reuses_the_whole_system_prompt():
    rig = rig_of()
    reused = [rig.cached(text(0, 2000) + text(i + 1, 30), 3, boundaries=[2000]) for i in range(5)]
    assert reused == [0, 2000, 2000, 2000, 2000]


def test_with_no_boundary_the_stride_helps_the_first_to_branch_and_it_helps_the_rest():
    rig = rig_of()
    assert [rig.cached(text(0, 1200) + [i] * 30) for i in range(3)] == [0, 2 * STRIDE, 1200]


def test_a_full_pool_gets_no_states_just_in_case():
    rig = rig_of(4)
    rig.cached(text(1, 30))
    rig.cached(text(0, 1200))
    assert rig.cached([*text(0, 1100), 0, 0]) == 0


def test_saving_states_takes_no_extra_step():
    rig = rig_of(chunked_prefill_size=4096)
    rig.cached(text(0, 1200), boundaries=[100, 1190])
    (batch,) = rig.engine.steps
    assert (batch.states.saves >= 0).nonzero()[0].tolist() == [99, STRIDE - 1, 2 * STRIDE - 1, 1189, 1198]
    assert rig.cached([*text(0, 100), 0]) == 100 and len(rig.engine.steps) == 2


def test_prompts_of_one_batch_are_each_extended_twice():
    rig, prompts = rig_of(chunked_prefill_size=4096), [text(n, n) for n in (70, 131, 203)]
    rig.finish(*(Generate(i, prompt, 1) for i, prompt in enumerate(prompts)))
    assert len(rig.engine.steps) == 1
    for more in ([1, 2], [2, 1]):
        assert [rig.cached(prompt + more, 5) for prompt in prompts] == [70, 131, 203]


@pytest.mark.parametrize("states", [3, 10, 1000])
@pytest.mark.parametrize("overlap", [False, True])
def test_a_few_shot_load_computes_its_prefix_once_however_few_states_there_are(states, overlap):
    rig, rng = rig_of(states, overlap=overlap), random.Random(0)
    requests = [Generate(i, text(0, 300) + rng.choices(range(4), k=30), 6) for i in range(40)]
    rig.finish(*requests)
    assert [rig.tokens(request.id) for request in requests] == list(map(answer, requests))
    assert rig.engine.computed <= 300 + 40 * 35


def test_a_request_that_is_turned_away_costs_no_copy():
    rig = Rig(150, model="recurrent")
    rig.cached(text(0, 30))
    rig.send(Generate(1, text(1, 80), 30))
    rig.step()
    rig.send(Generate(2, text(0, 30) + text(2, 60), 1))
    copies, carry_out = [], rig.engine.submit
    rig.engine.submit = lambda step: copies.extend(step.orders) or carry_out(step)
    rig.finish()
    assert len(copies) == 1 and rig.finished()[1:] == [1, 2]
