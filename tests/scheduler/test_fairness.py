"""No request waits for another's work, and the work that is passed still finishes."""

import itertools

import pytest

from radixserve.scheduler import admission
from radixserve.scheduler.messages import Generate
from tests.scheduler.rigs import KINDS, Rig, answer, text

CHAT = 9000


def choices(n, first_id=0, max_tokens=30, **fields):
    return [
        Generate(first_id + i, text(first_id, 12), max_tokens, group=first_id, **fields) for i in range(n)
    ]


def steps_to_first_token(rig, request):
    rig.send(request)
    for steps in range(1, 2000):
        rig.step()
        if rig.of(request.id):
            return steps - rig.engine.asynchronous  # With overlap, a step is read one step later.


def run_for(rig, steps, *requests):
    rig.send(*requests)
    for _ in range(steps):
        rig.step()


def check_answers(rig, *requests):
    rig.finish()
    assert [rig.tokens(request.id) for request in requests] == list(map(answer, requests))


def places(rig, **owner):
    running = rig.scheduler.planner.running
    return sum(all(getattr(each, name) == value for name, value in owner.items()) for each in running)


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("policy", ["lpm", "fcfs"])
@pytest.mark.parametrize("model", KINDS)
def test_a_chat_passes_long_prompts_and_costs_them_only_its_own_tokens(model, policy, overlap):
    rig = Rig(model=model, overlap=overlap, schedule_policy=policy, chunked_prefill_size=32)
    long, chat = [Generate(i, text(i, 300), 1) for i in range(2)], Generate(CHAT, text(9, 10), 3)
    run_for(rig, 2, *long)
    assert steps_to_first_token(rig, chat) == 1
    check_answers(rig, *long, chat)
    assert rig.finished() == [CHAT, 0, 1] and rig.engine.computed == 600 + 12


def test_a_middling_prompt_passes_a_long_one_and_a_chat_passes_both():
    rig = Rig(chunked_prefill_size=32)
    run_for(rig, 1, Generate(0, text(0, 600), 1))
    run_for(rig, 1, Generate(1, text(1, 200), 1))
    assert steps_to_first_token(rig, Generate(CHAT, text(9, 10), 1)) <= 2
    rig.finish()
    assert rig.finished() == [CHAT, 1, 0]


def test_long_prompts_get_about_half_of_the_budget_beside_endless_short_ones():
    rig, ids = Rig(chunked_prefill_size=32), itertools.count(2)
    run_for(rig, 1, Generate(0, text(0, 320), 1), Generate(1, text(1, 320), 1))
    for _ in range(2 * 20 + 2):
        run_for(rig, 1, *(Generate(i, text(i, 10), 1) for i in itertools.islice(ids, 5)))
    assert {0, 1} < set(rig.finished())


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("model", KINDS)
def test_a_chat_gets_a_place_beside_many_choices_and_nothing_is_computed_twice(model, overlap):
    rig = Rig(model=model, overlap=overlap, max_running_requests=8)
    many, chat = choices(16, max_tokens=12), Generate(CHAT, text(9, 10), 3)
    run_for(rig, 4, *many)
    assert places(rig) == 8 and steps_to_first_token(rig, chat) == 1
    check_answers(rig, *many, chat)
    assert rig.engine.computed <= 11 + 16 * 12 + 12


def test_a_chat_is_found_behind_more_choices_than_are_ranked():
    rig = Rig(max_running_requests=4)
    run_for(rig, 3, *choices(2048))
    assert steps_to_first_token(rig, Generate(CHAT, text(9, 10), 3)) == 1


@pytest.mark.parametrize(("model", "sizes"), [("full", {"capacity": 200}), ("recurrent", {"other": 8})])
def test_a_chat_gets_memory_beside_choices_that_have_taken_all_of_it(model, sizes):
    rig, many, chat = Rig(model=model, **sizes), choices(24, max_tokens=20), Generate(CHAT, text(9, 40), 9)
    run_for(rig, 12, *many)
    assert rig.scheduler.planner.queue and steps_to_first_token(rig, chat) == 1
    run_for(rig, 8)
    assert rig.finished()[-1] == CHAT, "once it runs, it is not the one to be preempted"
    check_answers(rig, *many, chat)


def test_places_are_shared_among_salts_and_within_a_salt_among_groups():
    rig = Rig(max_running_requests=12)
    red = [each for i in range(3) for each in choices(20, 100 * i, namespace="red")]
    run_for(rig, 3, *red)
    assert [places(rig, group=100 * i) for i in range(3)] == [4, 4, 4]
    blue = [Generate(500 + i, text(500 + i, 5), 30, namespace="blue") for i in range(20)]
    run_for(rig, 3, *blue)
    assert places(rig, salt="blue") == 6 and [places(rig, group=100 * i) for i in range(3)] == [2, 2, 2]
    running = rig.scheduler.planner.running.copy()
    run_for(rig, 5)
    assert rig.scheduler.planner.running == running, "equal shares preempt nobody"
    check_answers(rig, *red, *blue)


def test_a_salt_is_found_behind_another_salts_flood_of_single_requests():
    rig = Rig(max_running_requests=4)
    run_for(rig, 2, *(Generate(i, text(i, 5), 30) for i in range(600)))
    assert steps_to_first_token(rig, Generate(CHAT, text(CHAT, 10), 3, namespace="other")) == 1


def test_single_requests_of_one_salt_do_not_preempt_each_other():
    rig = Rig(max_running_requests=2)
    rig.finish(*(Generate(i, text(i, 5), 9 - i) for i in range(3)))
    assert rig.finished() == [1, 0, 2] and rig.engine.computed == 3 * 4 + 9 + 8 + 7


def test_short_prompts_pass_one_that_does_not_fit_for_a_bounded_time(monkeypatch):
    monkeypatch.setattr(admission, "PATIENCE_STEPS", 20)
    rig, large = Rig(420), Generate(1, text(1, 400), 1)
    run_for(rig, 1, Generate(0, text(0, 30), 10))
    run_for(rig, 1, large)
    assert steps_to_first_token(rig, Generate(CHAT, text(9, 30), 10)) == 1
    for i in range(2, 10):  # Each starts before the last has ended, so the large prompt would never fit.
        run_for(rig, 5, Generate(i, text(i, 30), 10))
    assert 3 < rig.finished().index(1) < 8
    check_answers(rig, large)


@pytest.mark.parametrize(("n", "most"), [(8, 8), (9, 8), (40, 40)])
def test_each_of_several_chats_gets_a_place_beside_many_choices(n, most):
    rig = Rig(max_running_requests=most)
    run_for(rig, 3, *choices(n))
    assert [steps_to_first_token(rig, Generate(CHAT + i, text(CHAT + i, 9), 12)) for i in range(3)] == [1] * 3


@pytest.mark.parametrize(
    "setup", [{"model": "recurrent", "other": 4}, {"disable_radix_cache": True, "max_running_requests": 4}]
)
def test_a_request_that_loses_its_work_does_not_lose_it_again_for_every_chat(setup):
    rig, batch = Rig(**setup), [Generate(i, text(i, 300), 100, group=0) for i in range(4)]
    run_for(rig, 8, *batch)
    for i in range(10):
        run_for(rig, 8, Generate(CHAT + i, text(CHAT + i, 10), 2))
        assert rig.finished()[-1] == CHAT + i
    check_answers(rig, *batch)
    assert rig.engine.computed < 4 * 399 + 10 * 11 + 320


def test_a_chat_passes_a_cached_turn_that_does_not_fit():
    rig = Rig(1000, chunked_prefill_size=16)
    rig.cached(text(0, 400))
    run_for(rig, 1, Generate(1, text(1, 700), 1))
    run_for(rig, 1, Generate(2, text(0, 400) + text(2, 10), 1))
    assert rig.scheduler.planner.queue and steps_to_first_token(rig, Generate(CHAT, text(9, 10), 1)) <= 2


def test_a_chat_does_not_wait_for_the_prefix_of_a_prompt_that_has_stalled():
    rig = Rig(chunked_prefill_size=16)
    run_for(rig, 1, Generate(0, text(0, 1600), 1))
    run_for(rig, 1, Generate(1, text(1, 700), 1))
    run_for(rig, 3, Generate(2, text(2, 300), 1))
    assert steps_to_first_token(rig, Generate(CHAT, text(1, 40) + text(9, 5), 1)) <= 4


def test_a_chat_preempts_no_more_requests_than_it_needs():
    rig = Rig(900, chunked_prefill_size=64)
    run_for(rig, 3, *(Generate(i, text(i, 650 if i == 6 else 20), 9, group=0) for i in range(7)))
    run_for(rig, 1, Generate(CHAT, text(9, 150), 1))
    assert [request.spec.id for request in rig.scheduler.planner.running] == [*range(6), CHAT]
