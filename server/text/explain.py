"""Explains why a prompt would hit or miss the prefix cache, and shows the place in the caller's text."""

import contextlib
from bisect import bisect_right
from dataclasses import dataclass
from typing import Any

from radixserve.errors import RequestError
from radixserve.orders import BLOCK_TOKENS
from radixserve.pools import STATE_POOL, WINDOW_POOL
from radixserve.scheduler.messages import Explained
from radixserve.scheduler.stats import MEMORY
from radixserve.server.text.offsets import ChatOffsets

EXCERPT_CHARACTERS = 80  # shown on either side of the place where the match ends
# The reason to report when tokens match, but this pool has nothing to resume from.
POOL_REASONS = {STATE_POOL: "no_state", WINDOW_POOL: "no_window"}
DETAILS = {
    "hit": "All that earlier requests computed of this prompt can be reused.",
    "cold": "No earlier prompt with this cache_salt starts like this one.",
    "diverged": "The closest earlier prompt differs from here on. Put what changes after what stays.",
    "evicted": "More of this prompt was cached, but was evicted. Pin it, or add memory or a --cache-dir.",
    "no_state": "More tokens match, but no state was kept for them. Mark the place with cache_control.",
    "no_window": "More tokens match, but their window was evicted. Pin it, or raise --swa-full-tokens-ratio.",
}


@dataclass(frozen=True)
class TokenizedPrompt:
    """A prompt's tokens and text. `token_ends` has the offset in `text` after each token."""

    ids: list[int]
    text: str
    token_ends: list[int]
    offsets: ChatOffsets | None = None  # only for a chat


def explain(prompt: TokenizedPrompt, found: Explained) -> dict[str, Any]:
    """Build the reply of /cache/explain from what the scheduler `found` for the prompt."""
    cached = found.stored or found.pools.cached
    reason, length = _reason(prompt, found, cached)
    cut = prompt.token_ends[length - 1] if length else 0
    message = None
    if offsets := prompt.offsets:
        with contextlib.suppress(RequestError):  # The template may refuse the placeholder.
            # The texts may diverge inside a token that starts before the message does, so the message is
            # looked up at the token's last character.
            if (index := offsets.message_at(max(cut, prompt.token_ends[length] - 1))) is not None:
                message = {"index": index, "role": offsets.chat.messages[index]["role"]}
    return {
        "prompt_tokens": len(prompt.ids),
        "cached_tokens": cached,
        "reason": reason,
        "detail": DETAILS[reason],
        "tier": found.tier if found.stored else MEMORY if cached else None,
        "position": length,
        "message": message,
        "before": prompt.text[max(cut - EXCERPT_CHARACTERS, 0) : cut],
        "after": prompt.text[cut : cut + EXCERPT_CHARACTERS],
    }


def _reason(prompt: TokenizedPrompt, found: Explained, cached: int) -> tuple[str, int]:
    """Return the reason that loses the most tokens, and the length at which it ends the match."""
    pools, reusable = found.pools, len(prompt.ids) - 1
    matched, seen = max(pools.matched, cached), max(pools.seen, cached)
    if 0 < cached == reusable or (found.stored and reusable - cached < BLOCK_TOKENS):
        return "hit", cached
    if seen <= _preamble_tokens(prompt):
        return "cold", seen
    if found.stored and seen - cached < BLOCK_TOKENS:  # A tier holds only whole blocks.
        matched = seen = cached
    losses = {
        "hit": 0,
        POOL_REASONS.get(found.lacks, "evicted"): matched - cached,
        "evicted": seen - matched,
        "diverged": 0 if pools.extends else reusable - seen,
    }
    reason = max(losses, key=losses.__getitem__)
    return reason, seen if reason == "diverged" else cached


def _preamble_tokens(prompt: TokenizedPrompt) -> int:
    """Count the tokens that any prompt starts with: a template's opening, or textless tokens like BOS."""
    start = 0
    if (offsets := prompt.offsets) and not offsets.chat.tools:
        with contextlib.suppress(RequestError):
            start = offsets.content_offset(0) % len(prompt.text)
    return bisect_right(prompt.token_ends, start)
