"""Finds what a request's body is routed by, in any protocol, without a template or a tokenizer."""

from array import array
from typing import Any

from msgspec import Struct, json

from radixserve.server.cluster.router import Prompt

# Clients move, add or respell these between turns, and no template shows them.
IGNORED = frozenset(["cache_control", "id", "signature", "status", "type"])
MAX_VALUES = 2**16  # of a chat. What follows them is left out.


class _Body(Struct):
    tools: Any = None
    system: Any = None
    instructions: Any = None
    messages: Any = None
    input: Any = None
    prompt: Any = None
    text: Any = None
    input_ids: Any = None
    cache_salt: Any = None
    extra_key: Any = None
    prompt_cache_key: Any = None


def read_prompt(content: bytes) -> Prompt:
    """A batch goes by its first prompt. A bad body has none, and a replica will say what is wrong with it."""
    try:
        body = json.decode(content, type=_Body)
        if chat := body.messages or body.input:
            turns = [{"role": "user", "content": chat}] if isinstance(chat, str) else chat
            tokens = _text([body.tools, body.system, body.instructions, turns])
        else:
            tokens = _tokens(body.prompt or body.text or body.input_ids or "")
    except (ValueError, TypeError, OverflowError, RecursionError):
        return Prompt()
    return Prompt(tokens, _name(body.cache_salt or body.extra_key), _name(body.prompt_cache_key))


def _name(value: Any) -> str | None:
    first = value[0] if value and isinstance(value, list) else value
    return first if isinstance(first, str) else None


def _tokens(prompt: Any) -> bytes:
    if isinstance(prompt, list) and isinstance(prompt[0], str | list):
        prompt = prompt[0]
    return prompt.encode() if isinstance(prompt, str) else array("i", prompt).tobytes()


def _text(chat: list[Any]) -> bytes:
    """Its strings in order, so that a longer conversation has a longer text that starts the same."""
    strings, stack = [], [chat]
    for _ in range(MAX_VALUES):
        if not stack:
            break
        value: Any = stack.pop()
        if isinstance(value, str):
            strings.append(value)
        elif isinstance(value, list):
            stack += reversed(value)
        elif isinstance(value, dict):
            stack += [value[name] for name in reversed(value) if name not in IGNORED]
    return "\n".join(strings).encode()
