import subprocess
import sys

import pytest

from radixserve import LLM, SamplingParams

GREEDY = SamplingParams(temperature=0)


@pytest.fixture(scope="module")
def llm(scripted):
    return LLM(scripted, max_total_tokens=300)


def test_generate_and_chat_take_one_input_or_many(llm):
    def texts(answers):
        return [answer.text for answer in answers]

    assert texts(llm.generate("1", GREEDY)) == texts(llm.generate([ord("1")], GREEDY)) == ["ok END!x"]
    assert texts(llm.generate(["2", "1"], GREEDY)) == ["🦉森", "ok END!x"]
    conversation = [{"role": "user", "content": "2"}]
    assert texts(llm.chat(conversation, GREEDY)) == ["🦉森"]
    assert texts(llm.chat([conversation] * 2, GREEDY)) == ["🦉森"] * 2
    assert [part.text for part in llm.stream_chat(conversation, GREEDY) if part.text] == ["🦉", "森"]


def test_a_stop_string_ends_the_work(llm):
    (answer,) = llm.generate("1", SamplingParams(temperature=0, stop="END", ignore_eos=True))
    assert (answer.text, answer.finish_reason, len(answer.token_ids)) == ("ok ", "stop", 6)
    assert llm.flush_cache()


def test_a_stream_survives_other_calls_and_closing_it_ends_its_work(llm):
    stream = llm.stream("z", GREEDY)
    assert next(stream).text == "z"
    assert llm.generate("1", GREEDY)[0].text == "ok END!x"
    assert not llm.flush_cache()
    assert [next(stream).text for _ in range(20)] == ["z"] * 20
    stream.close()
    assert llm.flush_cache()


def test_a_request_may_fill_the_pool_but_not_pass_it(llm):
    assert len(llm.generate([5] * 100, GREEDY)[0].token_ids) == 200
    assert llm.generate([5] * 300, SamplingParams(max_tokens=0))[0].finish_reason == "length"
    with pytest.raises(ValueError, match=r"the pool holds 300 tokens.*--max-total-tokens"):
        llm.generate(["fine", [5] * 300])
    assert llm.flush_cache()


def test_bad_input_raises_value_error(llm):
    with pytest.raises(ValueError, match="not valid Unicode"):
        llm.generate("owl \ud83e")
    with pytest.raises(ValueError, match="max_tokens must be an integer"):
        SamplingParams(max_tokens=2.5)


def test_the_offline_class_imports_no_web_library(scripted):
    code = (
        "import sys; from radixserve import LLM; LLM(sys.argv[1]).generate('1');"
        "print(*{'fastapi', 'starlette', 'uvicorn', 'zmq'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code, scripted], text=True).strip() == ""
