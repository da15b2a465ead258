"""How long a step may take, on a clock that counts the engine's work."""

import pytest

from radixserve.scheduler import scheduler
from radixserve.scheduler.messages import Generate
from radixserve.scheduler.pace import MIN_TOKENS, STEP_SECONDS, Pace
from tests.scheduler.rigs import Rig, answer, text

REACH = 300


@pytest.fixture
def paced(monkeypatch):
    def build(token_seconds, weights_seconds=0.0):
        rig, seconds = Rig(pace=Pace(REACH)), []

        def durations():
            for batch in rig.engine.steps[len(seconds) :]:
                effort = len(batch.positions) + batch.positions.sum() / REACH
                seconds.append(max(token_seconds * effort, weights_seconds))
            return seconds

        monkeypatch.setattr(scheduler, "perf_counter", lambda: sum(durations()))
        return rig, durations

    return build


def beside(rig, *prompts, stream=True, streams=1):
    rig.send(*(Generate(10 + i, text(10 + i, 2), 150, stream=stream) for i in range(streams)))
    rig.step()
    requests = [Generate(i, prompt, 1) for i, prompt in enumerate(prompts)]
    rig.finish(*requests)
    assert [rig.tokens(request.id) for request in requests] == list(map(answer, requests))
    return [len(batch.positions) for batch in rig.engine.steps[1:]]


@pytest.mark.parametrize("prompts", [[text(0, 900)], [text(i, 40) for i in range(9)]], ids=["long", "many"])
def test_a_stream_never_waits_long_for_prompts(paced, prompts):
    rig, durations = paced(0.002, weights_seconds=0.05)
    beside(rig, *prompts)
    assert 0.8 * STEP_SECONDS < max(durations()) < 1.1 * STEP_SECONDS


def test_prompts_are_cut_no_shorter_where_nobody_streams(paced):
    rig, _ = paced(0.002)
    assert beside(rig, text(0, 600), stream=False)[:2] == [257, 257]


def test_a_prompt_gets_on_however_slow_the_machine_is(paced):
    rig, _ = paced(5.0)
    assert beside(rig, text(0, 100))[:3] == [1 + MIN_TOKENS] * 3


def test_prompts_get_a_third_of_a_step_that_decoding_alone_makes_too_long(paced):
    rig, _ = paced(0.01)
    assert 130 < beside(rig, text(0, 100), streams=100)[0] <= 150


def test_a_request_that_has_passed_a_long_prompt_gets_short_steps_without_streaming(paced):
    rig, durations = paced(0.002)
    rig.send(Generate(0, text(0, 1500), 1))
    rig.step()
    rig.finish(Generate(1, text(1, 9), 5, stream=False))
    assert rig.finished() == [1, 0] and max(durations()[2:6]) < 1.1 * STEP_SECONDS < durations()[6]
