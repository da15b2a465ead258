import functools

import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer

from radixserve.cache import RadixKey
from radixserve.models.tokenizer import load_tokenizer
from radixserve.prefix import common_tokens
from radixserve.scheduler.messages import Generate, Output, Ready
from radixserve.server.text.chat import Chat
from radixserve.server.text.generation import Generation
from radixserve.server.text.intake import Intake
from radixserve.server.text.params import SamplingParams
from radixserve.server.text.stops import StopScanner
from radixserve.server.text.tokenizer import Tokenizer


def render(tokenizer, messages):
    return tokenizer.template.render(Chat(messages=messages))


@given(
    st.lists(st.text("abc", max_size=5), max_size=8),
    st.lists(st.text("abc", min_size=1, max_size=4), max_size=3),
)
def test_any_split_of_a_text_stops_at_the_same_place(pieces, stops):
    text = "".join(pieces)
    hits = [
        text[: end - len(s)]
        for end in range(len(text) + 1)
        for s in sorted(stops, key=len)[::-1]
        if text[:end].endswith(s)
    ]
    scanner, shown = StopScanner(stops), ""
    for piece in pieces:
        shown += "" if scanner.stopped else scanner.feed(piece)
    assert (shown + scanner.release(), scanner.stopped) == (hits[0] if hits else text, bool(hits))


def test_only_text_that_could_become_a_stop_is_held():
    scanner = StopScanner(["END!"])
    assert [scanner.feed(piece) for piece in ("ok E", "N", "d EE")] == ["ok ", "", "ENd E"]


@pytest.fixture(scope="module")
def tokenizers(vocabulary):
    return Tokenizer(vocabulary), AutoTokenizer.from_pretrained(vocabulary)


@given(st.lists(st.integers(0, 300) | st.integers(0, 49_151), min_size=1, max_size=20))
def test_text_streamed_a_token_at_a_time_is_what_transformers_decodes(tokenizers, ids):
    ours, theirs = tokenizers
    generation = Generation(Generate(0, [1], len(ids)), 0, SamplingParams(), ours, echo=None, chat=False)
    outputs = [*(Output(0, tokens=[token]) for token in ids), Output(0, finish="length")]
    assert "".join(generation.advance(output).text for output in outputs) == theirs.decode(
        ids, skip_special_tokens=True
    )


@given(st.text())
def test_text_is_encoded_as_transformers_does(tokenizers, text):
    ours, theirs = tokenizers
    assert ours.encode(text, add_special_tokens=True) == theirs.encode(text)


def test_sentencepiece_tokens_have_their_true_bytes(tmp_path):
    from transformers import LlamaTokenizer

    pieces = ["<unk>", "<s>", "</s>", "▁", "é", "▁é", *(f"<0x{byte:02X}>" for byte in range(256))]
    LlamaTokenizer({piece: i for i, piece in enumerate(pieces)}, [("▁", "é")]).save_pretrained(tmp_path)
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    tokenizer = Tokenizer(tmp_path)
    ids = tokenizer.encode("é 🦉", add_special_tokens=False)
    assert b"".join(map(tokenizer.token_bytes, ids)).decode() == " é 🦉"


@pytest.mark.parametrize("name", ["Llama-3.1", "Llama-3.2", "Qwen2.5", "Qwen3", "Qwen3-Instruct-2507"])
def test_published_templates_get_parts_and_the_developer_role(shared, front, name):
    tokenizer = front(shared / f"models/templates/{name}.jinja").tokenizer
    parts = [{"type": "text", "text": "Be "}, {"type": "text", "text": "brief."}]
    rich = [{"role": role, "content": parts} for role in ("developer", "user", "assistant", "user")]
    plain = [{"role": role, "content": "Be brief."} for role in ("system", "user", "assistant", "user")]
    assert render(tokenizer, rich) == render(tokenizer, plain)
    assert render(tokenizer, rich).count("Be brief.") == 4


# A published tokenizer is slow to load, so every template shares one. Each Tokenizer replaces the shared
# tokenizer's chat template, so only the newest Tokenizer can be used.
load_once = functools.cache(load_tokenizer)


@pytest.mark.parametrize("question", ["Why?", "Why do owls hunt at night? " * 40])
def test_boundaries_are_where_other_chats_and_the_next_turn_part(shared, vocabulary, question, monkeypatch):
    monkeypatch.setattr("radixserve.server.text.tokenizer.load_tokenizer", load_once)
    system = {"role": "system", "content": "You know all about owls. " * 5}
    chat = [system, {"role": "user", "content": question}]
    other = [system, {"role": "user", "content": "Name one."}]
    later = [*chat, {"role": "assistant", "content": "Mice."}, {"role": "user", "content": "Oh."}]
    for template in (shared / "models/templates").iterdir():
        tokenizer = Tokenizer(vocabulary, str(template))
        ids, *others = (
            tokenizer.encode(render(tokenizer, c), add_special_tokens=False) for c in (chat, other, later)
        )
        common = [common_tokens(bytes(RadixKey(ids)), bytes(RadixKey(each))) for each in others]
        intake = Intake(tokenizer, Ready(2**16, 4096, 4096, 4096, [0], wants_boundaries=True))
        (generation,) = intake.chats([Chat(messages=chat)], SamplingParams(), stream=False)
        assert generation.request.boundaries == common, template.name


def test_two_user_messages_in_a_row_are_joined_only_where_the_template_insists(folders, tmp_path):
    chat = Chat(messages=[{"role": "user", "content": text} for text in "ab"])
    assert Tokenizer(folders[False]).template.render(chat) == "<s>[user]a[user]b"
    (strict := tmp_path / "strict.jinja").write_text(
        "{{ raise_exception('Take turns.') if messages[1:] and messages[1].role == 'user' }}"
        "{{ messages[0].content }}"
    )
    template = Tokenizer(folders[False], str(strict)).template
    assert template.render(chat) == "a\n\nb"
    assert template.render(Chat(messages=[{"role": "assistant", "content": "Hi"}, *chat.messages])) == ""


def test_messages_as_other_servers_wrote_them_are_read(folders):
    messages = [
        {"role": "assistant", "refusal": "No.", "reasoning": {"effort": "low"}, "tool_calls": {}},
        {"role": "assistant", "content": [{"type": "refusal", "refusal": "Never."}], "function_call": None},
        {"role": "tool", "tool_call_id": 7, "content": ["a", "b"]},
    ]
    assert (
        Tokenizer(folders[False])
        .template.render(Chat(messages=messages))
        .startswith("<s>[assistant]No.[assistant]Never.[user]<tool_response>\nab")
    )
