"""Tools, reasoning and structured output, through the real openai client and a real server."""

import json

import openai
import pydantic
import pytest
import transformers

from radixserve import LLM, SamplingParams
from tests import checkpoints
from tests.server.text.templates import TEMPLATES
from tests.servers import serving

THINK, END_THINK = 259, 260
ARGUMENTS = '{"q":"a}é","k":[1]}'
CALL = f'<tool_call>\n{{"name": "find", "arguments": {ARGUMENTS}}}\n</tool_call>'
MORNING = [{"role": "user", "content": "Good morning"}]


class Animal(pydantic.BaseModel):
    legs: int = pydantic.Field(ge=1, le=8)


class Weather(pydantic.BaseModel):
    """Tells the weather in a city."""

    city: str = pydantic.Field(max_length=20)


FIND = {"type": "function", "function": {"name": "find", "parameters": {"type": "object"}}}
STRICT = [openai.pydantic_function_tool(Animal), openai.pydantic_function_tool(Weather)]


@pytest.fixture(scope="module")
def thinker(tmp_path_factory):
    """Left alone, it writes <think>hm</think>Six."""
    script = [*b"]", THINK, *b"hm", END_THINK, *b"Six", checkpoints.EOS]
    folder = checkpoints.save_scripted(tmp_path_factory.mktemp("thinker"), [script])
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder, chat_template=TEMPLATES["qwen"])
    tokenizer.add_tokens(["<think>", "</think>"], special_tokens=True)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def server(thinker):
    with serving("serve", thinker) as running:
        yield running
        assert "Traceback" not in running.log.read_text()


def request(messages=MORNING, **fields):
    return {"model": "any", "messages": messages, "temperature": 0, "max_tokens": 300, **fields}


def chat(server, messages=MORNING, **fields):
    return server.client.chat.completions.create(**request(messages, **fields))


def writing(text):
    return {"extra_body": {"ebnf": f"start: {json.dumps(text)}"}}


def prompt_of(server, messages, **fields):
    return (
        chat(server, messages, max_tokens=0, extra_body={"echo": True}, **fields).choices[0].message.content
    )


def test_parts_and_the_developer_role_reach_the_prompt(server):
    parts = [{"type": "text", "text": "Be "}, {"type": "text", "text": "brief."}]
    roles = ["developer", "system", "user", "assistant", "tool"]
    prompt = prompt_of(server, [{"role": role, "content": parts} for role in roles])
    assert prompt == "".join(f"[{role}]Be brief.</s>" for role in ["system", *roles[1:]]) + "[assistant]"


@pytest.mark.parametrize("content", [{"content": None}, {}])
def test_an_earlier_call_is_rendered_with_no_stray_none(server, content):
    call = {"id": "1", "type": "function", "function": {"name": "find", "arguments": '{"q":1}'}}
    prompt = prompt_of(
        server, [*MORNING, {"role": "assistant", "tool_calls": [call], **content}], tools=[FIND]
    )
    assert (
        '[assistant]<tool_call>\n{"name": "find", "arguments": {"q": 1}}' in prompt and "None" not in prompt
    )


def test_two_calls_stream_as_they_come_whole(server):
    fields = {"tools": [FIND], **writing(f"{CALL}\n{CALL}")}
    (whole,) = chat(server, **fields).choices
    assert [(call.function.name, call.function.arguments) for call in whole.message.tool_calls] == [
        ("find", ARGUMENTS)
    ] * 2
    assert (whole.message.content, whole.finish_reason) == (None, "tool_calls")

    choices = [chunk.choices[0] for chunk in chat(server, stream=True, **fields)]
    deltas = [call for choice in choices for call in choice.delta.tool_calls or []]
    for index in range(2):
        mine = [delta for delta in deltas if delta.index == index]
        assert [delta.function.name for delta in mine if delta.id or delta.function.name] == ["find"]
        assert "".join(delta.function.arguments for delta in mine) == ARGUMENTS
    assert len({delta.id for delta in deltas if delta.id}) == 2
    assert choices[-1].finish_reason == "tool_calls" and not any(choice.delta.content for choice in choices)

    (single,) = chat(server, parallel_tool_calls=False, **fields).choices
    assert (len(single.message.tool_calls), single.finish_reason) == (1, "tool_calls")


def test_a_required_or_named_call_is_made(server):
    fields = {"tools": STRICT, "parallel_tool_calls": False}
    (choice,) = server.client.chat.completions.parse(**request(tool_choice="required", **fields)).choices
    assert choice.finish_reason == "tool_calls"
    assert isinstance(choice.message.tool_calls[0].function.parsed_arguments, Animal | Weather)
    for tool in (Animal, Weather):
        named = {"type": "function", "function": {"name": tool.__name__}}
        with server.client.chat.completions.stream(**request(tools=STRICT, tool_choice=named)) as stream:
            (call,) = stream.get_final_completion().choices[0].message.tool_calls
        assert isinstance(call.function.parsed_arguments, tool)


@pytest.mark.parametrize("choice", ["auto", "none"])
def test_a_model_that_need_not_call_answers_in_text(server, choice):
    (answer,) = chat(server, tools=STRICT, tool_choice=choice).choices
    assert (answer.message.reasoning_content, answer.message.content) == ("hm", "Six")
    assert (answer.message.tool_calls, answer.finish_reason) == (None, "stop")


def test_reasoning_is_told_apart_beside_a_stop_string(server):
    whole = chat(server, stop=["#####"])
    message = whole.choices[0].message
    assert (message.reasoning_content, message.content) == ("hm", "Six")
    assert whole.usage.completion_tokens_details.reasoning_tokens == 4
    deltas = [chunk.choices[0].delta for chunk in chat(server, stop=["#####"], stream=True)]
    assert "".join(getattr(delta, "reasoning_content", "") for delta in deltas) == "hm"
    assert "".join(delta.content for delta in deltas) == "Six"


@pytest.mark.parametrize(
    ("stop", "reasoning", "content", "calls"),
    [
        (["find", "a}", "\n"], "hm", "Six", 1),
        (["ix"], "hm", "S", 0),
        (["mS", "x<"], "hm", "Six", 1),
        (["m"], "h", "", 0),
        (["</think>"], "hm", "", 0),
    ],
)
def test_a_stop_string_ends_text_or_reasoning_and_never_a_call(server, stop, reasoning, content, calls):
    fields = request(tools=[FIND], stop=stop, **writing(f"Six\n{CALL}"))
    chunks = [chunk.choices[0] for chunk in chat(server, stream=True, **fields)]
    (choice,) = chat(server, **fields).choices
    assert (choice.message.reasoning_content, choice.message.content) == (reasoning, content)
    assert [call.function.arguments for call in choice.message.tool_calls or []] == [ARGUMENTS] * calls
    assert "".join(chunk.delta.content or "" for chunk in chunks) == content
    assert chunks[-1].finish_reason == choice.finish_reason == ("tool_calls" if calls else "stop")


def test_reasoning_counts_toward_max_tokens(server):
    reply = chat(server, max_completion_tokens=5)
    (choice,) = reply.choices
    assert (choice.message.content, choice.finish_reason, reply.usage.completion_tokens) == ("S", "length", 5)


@pytest.mark.parametrize("fields", [{"ebnf": "root ::= root"}, {"json_schema": {"$ref": "#"}}], ids=str)
def test_a_grammar_that_matches_nothing_gets_a_400_before_any_event(server, fields):
    with pytest.raises(openai.BadRequestError, match="matches no text"):
        server.client.completions.create(model="any", prompt="Hi", stream=True, extra_body=fields)


def test_a_loose_tool_with_an_odd_schema_does_not_spoil_a_strict_one(server):
    def tool(name, **field):
        return {
            "type": "function",
            "function": {"name": name, "parameters": {"properties": {"a": field}, "required": None}},
        }

    odd, wide = tool("odd", type="str"), tool("wide", type="integer", minimum=-(2**63), enum=None)
    assert chat(server, tools=[*STRICT, odd, wide]).choices[0].message.content == "Six"
    assert chat(server, tools=[wide], tool_choice="required").choices[0].message.tool_calls
    with pytest.raises(openai.BadRequestError, match=r"tools\.0\.parameters"):
        chat(server, tools=[odd], tool_choice="required")


def test_reasoning_is_free_before_a_schema(server):
    message = server.client.chat.completions.parse(**request(response_format=Animal)).choices[0].message
    assert message.reasoning_content == "hm" and isinstance(message.parsed, Animal)


def test_a_bad_schema_gets_a_400_before_any_event(server):
    schema = {"type": "json_schema", "json_schema": {"name": "x", "schema": {"type": "owl"}}}
    with pytest.raises(openai.BadRequestError, match="owl"):
        chat(server, response_format=schema, stream=True)


def test_completions_and_the_offline_llm_are_constrained(server, thinker):
    answer = server.client.completions.create(
        model="any", prompt="Hi", extra_body={"regex": "ow+l{2}"}, temperature=0, logit_bias={ord("l"): 100}
    )
    assert (answer.choices[0].text, answer.choices[0].finish_reason) == ("owll", "stop")
    llm, params = LLM(thinker), SamplingParams(json_schema=Animal.model_json_schema(), temperature=0)
    Animal.model_validate_json(llm.generate("Hi", params)[0].text)
    Animal.model_validate_json(llm.chat(MORNING, params)[0].text.removeprefix("hm"))


def test_a_trained_model_whose_template_knows_no_tools_calls_one_and_goes_on(smollm):
    asked = [{"role": "user", "content": "What is the weather in Paris?"}]
    with serving("serve", smollm) as running:
        parse = running.client.chat.completions.parse
        first = parse(**request(asked, tools=STRICT[1:], tool_choice="required"))
        (call,) = (message := first.choices[0].message).tool_calls
        assert "Paris" in call.function.parsed_arguments.city

        later = [*asked, message, {"role": "tool", "tool_call_id": call.id, "content": "Sunny."}]
        second = chat(running, later, tools=STRICT[1:], tool_choice="none", max_tokens=8)
        assert second.choices[0].message.content and not second.choices[0].message.tool_calls
        assert second.usage.prompt_tokens_details.cached_tokens >= first.usage.total_tokens - 2

        owl = [{"role": "user", "content": "How many legs has an owl? Answer in JSON."}]
        assert isinstance(parse(**request(owl, response_format=Animal)).choices[0].message.parsed, Animal)
