"""A model that thinks and calls tools on cue, for the protocols that are translated to a chat."""

import copy

import transformers
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, processors
from transformers.convert_slow_tokenizer import bytes_to_unicode

from tests.checkpoints import BOS, END_OF_TURN, EOS, save_scripted

# An assistant's turn opens with the last character before it, which picks the script.
TEMPLATE = (
    "{{ bos_token }}{% for t in tools or [] %}[tool {{ t.function.name }}]{{ t.function.description }}"
    "{% endfor %}"
    "{% if reasoning_effort and reasoning_effort != 'none' %}[effort]{{ reasoning_effort }}{% endif %}"
    "{% for m in messages %}[{{ m.role }}]"
    "{% if m.role == 'assistant' and not loop.first %}{{ loop.previtem.content[-1:] }}{% endif %}"
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
    "{% for call in m.tool_calls or [] %}{{ '\\n' if m.content or not loop.first }}<tool_call>\n"
    '{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}\n'
    "</tool_call>{% endfor %}{{ eos_token if m.role == 'assistant' }}{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{{ messages[-1].content[-1:] }}{% endif %}"
)
# The pieces of a script are whole tokens, which a prompt that quotes it gets again.
THINKS = ["<think>", "hmm", "</think>", "Six"]
CALLS = [
    "<think>Look",
    " it up.</think>",
    "Looking.",
    '\n<tool_call>\n{"name": "find", "arguments": {"k": [1], "q": "a}',
    'é"}}\n</tool_call>',
    '\n<tool_call>\n{"name": "zoo__count", "arguments": {"legs"',
    ": 2}}\n</tool_call>",
]
# They take the ids of bytes that UTF-8 never uses.
PIECES = dict(zip([*THINKS, *CALLS], range(0xF5, 0x100), strict=True))

FIND = {"type": "object", "properties": {"k": {"type": "array"}, "q": {"type": "string"}}}
COUNT = {
    "type": "object",
    "properties": {"legs": {"enum": [2]}},
    "required": ["legs"],
    "additionalProperties": False,
}
ARGUMENTS = [{"k": [1], "q": "a}é"}, {"legs": 2}]


def save_agent(folder):
    """After 1 it writes text, after 2 wide characters; after 3 it thinks, and after 4 calls two tools."""
    scripts = [[*b"1ok END!x", EOS], [*"2🦉森".encode(), END_OF_TURN]]
    scripts += [[ord(cue), *map(PIECES.get, pieces), EOS] for cue, pieces in (("3", THINKS), ("4", CALLS))]
    save_scripted(folder, scripts)
    vocabulary = {piece: byte for byte, piece in bytes_to_unicode().items() if byte not in PIECES.values()}
    backend = Tokenizer(models.BPE(vocabulary | PIECES, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_tokens([AddedToken(piece, normalized=False) for piece in PIECES])
    backend.add_special_tokens(["<s>", "</s>", "<eot>"])
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", BOS)])
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=TEMPLATE
    ).save_pretrained(folder)
    return folder


def was_the_prompt(server, text, tokens):
    """Whether the cache holds one BOS and then `text`, and they are that many tokens."""
    usage = server.client.completions.create(model="any", prompt=text + "~", max_tokens=1).usage
    return usage.prompt_tokens - 1 == usage.prompt_tokens_details.cached_tokens == tokens


def without_ids(value):
    if isinstance(value, dict):
        return {key: without_ids(each) for key, each in value.items() if key not in ("id", "call_id")}
    return [without_ids(each) for each in value] if isinstance(value, list) else value


def mistyped(body):
    """Copies of `body`, each with a wrong value in one place, and that place."""

    def places(value, path):
        if isinstance(value, dict | list):
            for key in value if isinstance(value, dict) else range(len(value)):
                yield (*path, key)
                yield from places(value[key], (*path, key))

    for *parents, last in places(body, ()):
        for wrong in (None, -1.5, "?", [[]], {"type": {}}):
            changed = parent = copy.deepcopy(body)
            for key in parents:
                parent = parent[key]
            parent[last] = wrong
            yield changed, (*parents, last)
