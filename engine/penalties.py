"""The penalties, biases and bans that a request's settings and earlier tokens put on its logits."""

import struct
from collections.abc import Collection, Iterable

import numpy as np

from radixserve.engine.sampling import SamplingSettings
from radixserve.ops.logits_processing import CHANGE

# A ban is finite, unlike a grammar's mask, so a banned token is still sampled if the grammar allows no other.
BANNED = -1e30

_CHANGE = struct.Struct("=iff")


def has_penalties(s: SamplingSettings) -> bool:
    return bool(_counts_tokens(s) or s.logit_bias or s.min_tokens)


def _counts_tokens(s: SamplingSettings) -> bool:
    return bool(s.presence_penalty or s.frequency_penalty or s.repetition_penalty != 1)


class Penalties:
    """Keeps a packed CHANGE record for each affected token, so that a step only has to join the records.

    A record depends only on the token's count, so a resumed request gets the same bits. The `banned` tokens
    are never allowed, and the stop tokens not before `min_tokens`.
    """

    def __init__(
        self,
        settings: SamplingSettings,
        prompt: Iterable[int],
        output: Iterable[int],
        banned: Collection[int] = (),
    ) -> None:
        self._settings, self._counting = settings, _counts_tokens(settings)
        self._counts: dict[int, int] = {}  # how often each token is in the output
        self._until_stops = settings.min_tokens
        self._always_banned = set(banned)
        self._banned = {*banned, *(settings.stop_ids if settings.min_tokens else ())}
        seen = set(prompt if settings.repetition_penalty != 1 else ())
        tokens = [*seen, *(settings.logit_bias.keys() - seen)]
        changes = np.zeros(len(tokens), CHANGE)
        changes["token"], changes["penalty"] = tokens, 1
        changes["penalty"][: len(seen)] = settings.repetition_penalty
        changes["offset"] = [settings.logit_bias.get(token, 0) for token in tokens]
        self.changes = bytearray(changes.tobytes())
        self._offsets = dict(zip(tokens, range(0, len(self.changes), _CHANGE.size), strict=True))
        self._prompt_end = len(seen) * _CHANGE.size
        for token in self._banned:
            self._write(token)
        for token in output:
            self.accept(token)

    def accept(self, token: int) -> None:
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
        place = self._offsets.setdefault(token, len(self.changes))
        penalty = s.repetition_penalty if count or place < self._prompt_end else 1
        offset = s.logit_bias.get(token, 0) - s.presence_penalty * (count > 0) - s.frequency_penalty * count
        if token in self._banned:
            offset = BANNED
        self.changes[place : place + _CHANGE.size] = _CHANGE.pack(token, penalty, offset)
