"""Says why a prompt would or would not be found in the cache, and shows where, in the caller's own text."""

import contextlib
from bisect import bisect_right
from dataclasses import dataclass
from typing import Any

from radixserve.errors import RequestError
from radixserve.orders import BLOCK_TOKENS
from radixserve.pools import STATE_POOL, WINDOW_POOL
from radixserve.scheduler.messages import Explained
from radixserve.scheduler.stats import MEMORY
from radixserve.server.text.places import Places

SHOWN = 80  # characters on either side
LACKING = {STATE_POOL: "no_state", WINDOW_POOL: "no_window"}
DETAILS = {
    "hit": "All that earlier requests computed of this prompt can be reused.",
    "cold": "No earlier prompt with this cache_salt starts like this one.",
    "diverged": "The closest earlier prompt differs from here on. Put what changes after what stays.",
    "evicted": "More of this prompt was cached, but was evicted. Pin it, or add memory or a --cache-dir.",
    "no_state": "More tokens match, but no state was kept for them. Mark the place with cache_control.",
    "no_window": "More tokens match, but their window was evicted. Pin it, or raise --swa-full-tokens-ratio.",
}


@dataclass(frozen=True)
class Prompt:
    ids: list[int]
    text: str
    token_ends: list[int]
    places: Places | None = None  # if it is a chat


def explain(prompt: Prompt, found: Explained) -> dict[str, Any]:
    cached = found.stored or found.pools.cached
    reason, length = _reason(prompt, found, cached)
    cut = prompt.token_ends[length - 1] if length else 0
    message = None
    if places := prompt.places:
        with contextlib.suppress(RequestError):  # The template refuses a stand-in.
            # Where texts part inside a token, that token may start before the message does.
            if (index := places.message_at(max(cut, prompt.token_ends[length] - 1))) is not None:
                message = {"index": index, "role": places.chat.messages[index]["role"]}
    return {
        "prompt_tokens": len(prompt.ids),
        "cached_tokens": cached,
        "reason": reason,
        "detail": DETAILS[reason],
        "tier": found.tier if found.stored else MEMORY if cached else None,
        "position": length,
        "message": message,
        "before": prompt.text[max(cut - SHOWN, 0) : cut],
        "after": prompt.text[cut : cut + SHOWN],
    }


def _reason(prompt: Prompt, found: Explained, cached: int) -> tuple[str, int]:
    """That which costs the most tokens, and the length at which it ends the match."""
    pools, reusable = found.pools, len(prompt.ids) - 1
    matched, seen = max(pools.matched, cached), max(pools.seen, cached)
    if 0 < cached == reusable or (found.stored and reusable - cached < BLOCK_TOKENS):
        return "hit", cached
    if seen <= _preamble(prompt):
        return "cold", seen
    if found.stored and seen - cached < BLOCK_TOKENS:  # A tier holds only whole blocks.
        matched = seen = cached
    losses = {
        "hit": 0,
        LACKING.get(found.lacks, "evicted"): matched - cached,
        "evicted": seen - matched,
        "diverged": 0 if pools.extends else reusable - seen,
    }
    reason = max(losses, key=losses.__getitem__)
    return reason, seen if reason == "diverged" else cached


def _preamble(prompt: Prompt) -> int:
    """Tokens that any prompt may start with: a template's opening, or those that stand for no text."""
    start = 0
    if (places := prompt.places) and not places.chat.tools:
        with contextlib.suppress(RequestError):
            start = places.at(0) % len(prompt.text)
    return bisect_right(prompt.token_ends, start)
