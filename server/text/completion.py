"""What a request gives back."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from radixserve.scheduler.messages import FinishReason


@dataclass(frozen=True, kw_only=True, slots=True)
class TokenLogprob:
    """The model's own log-probability of a token, before temperature and filters.

    It is None for the first token of a prompt. `top` has the likeliest tokens at that position.
    """

    token_id: int
    utf8: bytes  # may be part of a character
    logprob: float | None
    offset: int  # characters of the answer's text before it
    top: tuple[TokenLogprob, ...] = ()

    @property
    def token(self) -> str:
        return self.utf8.decode(errors="backslashreplace")


class Event(NamedTuple):
    """A piece of a chat answer. A call has a tool's whole name, and the JSON of its arguments follows."""

    kind: Literal["reasoning", "text", "call", "arguments"]
    text: str


def join_events(events: Iterable[Event]) -> list[Event]:
    joined: list[Event] = []
    for kind, run in itertools.groupby(events, lambda event: event.kind):
        texts = [event.text for event in run]
        joined += [Event(kind, text) for text in (texts if kind == "call" else ["".join(texts)])]
    return joined


@dataclass(kw_only=True, slots=True)
class Completion:
    """An answer, or in a stream the part of it that is new. Only its last part has a `finish_reason`.

    `index` counts through the prompts, and through the `n` answers to each. `token_ids` are the
    generated tokens. `cached_tokens` of the `prompt_tokens` were not computed again.
    """

    index: int
    prompt_tokens: int
    cached_tokens: int
    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[TokenLogprob] | None = None
    finish_reason: FinishReason | None = None
    # For the protocols alone: a chat's parsed text, in events that are never empty; how many of
    # `token_ids` are reasoning; and the string or token that ended it.
    events: list[Event] = field(default_factory=list, repr=False, compare=False)
    reasoning_tokens: int = field(default=0, repr=False, compare=False)
    matched_stop: str | int | None = field(default=None, repr=False, compare=False)


def join_parts(parts: Iterable[Completion]) -> list[Completion]:
    """Whole answers from the parts of a stream, in order of index."""
    by_index: dict[int, list[Completion]] = {}
    for part in parts:
        by_index.setdefault(part.index, []).append(part)
    return [
        Completion(
            index=index,
            prompt_tokens=mine[-1].prompt_tokens,
            cached_tokens=mine[-1].cached_tokens,
            text="".join(part.text for part in mine),
            token_ids=[token for part in mine for token in part.token_ids],
            logprobs=None
            if mine[0].logprobs is None
            else [lp for part in mine for lp in part.logprobs or ()],
            finish_reason=mine[-1].finish_reason,
            events=join_events(event for part in mine for event in part.events),
            reasoning_tokens=sum(part.reasoning_tokens for part in mine),
            matched_stop=mine[-1].matched_stop,
        )
        for index, mine in sorted(by_index.items())
    ]
