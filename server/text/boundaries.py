"""Predicts the lengths at which later prompts will diverge from a chat's prompt.

A model with sliding-window or recurrent layers can resume only where the cache has kept a window or a state.
These lengths, the boundaries, tell the cache where to keep one.
"""

import contextlib
import itertools
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from radixserve.errors import RequestError
from radixserve.prefix import common_tokens
from radixserve.server.text.conversation import SYSTEM_ROLES, Message
from radixserve.server.text.offsets import PLACEHOLDER, ChatOffsets, common_prefix_length

MIN_TOKENS = 8  # A shorter prefix is cheaper to recompute than to keep a state for.
CUT_MARGIN = 64  # Only this many characters on either side of a cut can change the tokens at the cut.
_USER, _ASSISTANT = ({"role": role, "content": PLACEHOLDER} for role in ("user", "assistant"))


def _common_length(a: NDArray[np.int32], b: NDArray[np.int32]) -> int:
    return common_tokens(a.tobytes(), b.tobytes())


def boundaries(prompt: ChatOffsets, ids: NDArray[np.int32]) -> list[int]:
    """Return how many of `ids` are shared with another chat on this system prompt, and with the next turn.

    `ids` are the tokens of `prompt`. Only the template knows what it writes between messages and what it
    drops from earlier turns, so both of the other prompts are rendered too.
    """
    chat, text, encode = prompt.chat, prompt.text, prompt.encoder.encode

    def render(*messages: Message) -> str:
        other = replace(chat, messages=messages, add_generation_prompt=True, continue_final_message=False)
        return prompt.renderer.render(other)

    messages, lengths = chat.messages, []
    with contextlib.suppress(RequestError):
        system = itertools.takewhile(lambda message: message["role"] in SYSTEM_ROLES, messages)
        lengths.append(_common_length(ids, encode(render(*system, _USER))))
    with contextlib.suppress(RequestError):
        later = render(*messages, *([] if chat.continue_final_message else [_ASSISTANT]), _USER)
        cut = common_prefix_length(text, later)
        # The length is counted back from the end, so that a long history is not tokenized twice.
        start = max(cut - CUT_MARGIN, 0)
        tail = encode(text[start:])
        lengths.append(len(ids) - len(tail) + _common_length(tail, encode(later[start : cut + CUT_MARGIN])))
    return [length for length in lengths if length >= MIN_TOKENS]
