"""Where other prompts will part from a conversation's. Caches that cannot resume everywhere need to know."""

import contextlib
import itertools
from dataclasses import replace

from radixserve.cache import RadixKey
from radixserve.errors import RequestError
from radixserve.prefix import common_tokens
from radixserve.server.text.chat import Chat
from radixserve.server.text.conversation import Message
from radixserve.server.text.places import STAND_IN, common_characters
from radixserve.server.text.tokenizer import Tokenizer

MIN_TOKENS = 8  # Fewer are cheaper to compute than to keep a state for.
NEARBY = 64  # characters on either side of a cut that could change the tokens at it
_USER, _ASSISTANT = ({"role": role, "content": STAND_IN} for role in ("user", "assistant"))


def _common(a: list[int], b: list[int]) -> int:
    return common_tokens(bytes(RadixKey(a)), bytes(RadixKey(b)))


def boundaries(tokenizer: Tokenizer, chat: Chat, text: str, ids: list[int]) -> list[int]:
    """The `ids` shared with another chat on the same system prompt, and with this chat's next turn.

    Only the template knows what it writes between messages, or drops from earlier turns, so it renders both.
    """

    def encode(part: str) -> list[int]:
        return tokenizer.encode(part, add_special_tokens=False)

    def render(*messages: Message) -> str:
        other = replace(chat, messages=messages, add_generation_prompt=True, continue_final_message=False)
        return tokenizer.template.render(other)

    messages, lengths = chat.messages, []
    with contextlib.suppress(RequestError):
        system = itertools.takewhile(lambda message: message["role"] in ("system", "developer"), messages)
        lengths.append(_common(ids, encode(render(*system, _USER))))
    with contextlib.suppress(RequestError):
        later = render(*messages, *([] if chat.continue_final_message else [_ASSISTANT]), _USER)
        cut = common_characters(text, later)
        # Counted back from the end, so that a long history is not tokenized twice.
        start = max(cut - NEARBY, 0)
        tail = encode(text[start:])
        lengths.append(len(ids) - len(tail) + _common(tail, encode(later[start : cut + NEARBY])))
    return [length for length in lengths if length >= MIN_TOKENS]
