"""What a request's settings and history do to its logits."""

import struct
from collections.abc import Collection, Iterable
from typing import Protocol

import numpy as np

from radixserve.ops.logits_processing import CHANGE

# Finite, unlike a mask's, so that a grammar that leaves nothing else can still have the token.
BANNED = -1e30

_CHANGE = struct.Struct("=iff")


class Settings(Protocol):
    prompt: list[int]
    presence_penalty: float
    frequency_penalty: float
    repetition_penalty: float
    logit_bias: dict[int, float]
    min_tokens: int
    stop_ids: list[int]


def has_penalties(s: Settings) -> bool:
    return bool(_counts_tokens(s) or s.logit_bias or s.min_tokens)


def _counts_tokens(s: Settings) -> bool:
    return bool(s.presence_penalty or s.frequency_penalty or s.repetition_penalty != 1)


class Penalties:
    """Keeps one change for each token that has any, packed, so that a step need only join them.

    A change is a function of the token's count, so it is the same however the history came about.
    `banned` tokens are so throughout, and stop tokens until `min_tokens`.
    """

    def __init__(self, settings: Settings, output: Iterable[int], banned: Collection[int]) -> None:
        self._settings, self._counting = settings, _counts_tokens(settings)
        self._counts: dict[int, int] = {}  # in the output
        self._until_stops = settings.min_tokens
        self._always_banned = set(banned)
        self._banned = {*banned, *(settings.stop_ids if settings.min_tokens else ())}
        seen = set(settings.prompt if settings.repetition_penalty != 1 else ())
        tokens = [*seen, *(settings.logit_bias.keys() - seen)]
        changes = np.zeros(len(tokens), CHANGE)
        changes["token"], changes["penalty"] = tokens, 1
        changes["penalty"][: len(seen)] = settings.repetition_penalty
        changes["offset"] = [settings.logit_bias.get(token, 0) for token in tokens]
        self.changes = bytearray(changes.tobytes())
        self._places = dict(zip(tokens, range(0, len(self.changes), _CHANGE.size), strict=True))
        self._prompt_end = len(seen) * _CHANGE.size
        for token in self._banned:
            self._write(token)
        for token in output:
            self.take(token)

    def take(self, token: int) -> None:
        if self._counting:
            count = self._counts[token] = self._counts.get(token, 0) + 1
            if count == 1 or self._settings.frequency_penalty:
                self._write(token)
        self._until_stops -= 1
        if self._until_stops == 0:
            self._banned = self._always_banned
            for stop in self._settings.stop_ids:
                self._write(stop)

    def _write(self, token: int) -> None:
        s, count = self._settings, self._counts.get(token, 0)
        place = self._places.setdefault(token, len(self.changes))
        penalty = s.repetition_penalty if count or place < self._prompt_end else 1
        offset = s.logit_bias.get(token, 0) - s.presence_penalty * (count > 0) - s.frequency_penalty * count
        if token in self._banned:
            offset = BANNED
        self.changes[place : place + _CHANGE.size] = _CHANGE.pack(token, penalty, offset)
