"""From hidden states to tokens and their log-probabilities."""

import math
from collections.abc import Callable
from dataclasses import replace
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from radixserve.engine.grammars import Grammars
from radixserve.engine.logits_processor import LogitsProcessor
from radixserve.engine.step import NO_LOGPROBS, SAMPLE, SPOILED, Step, TokenScore
from radixserve.ops.base import Logprobs, Ops
from radixserve.ops.batch import Ints, Sampling
from radixserve.ops.logits_processing import CHANGE, LogitsProcessorBatch


class Chosen(NamedTuple):
    """A run of output rows. They may still be on their way to the host."""

    on_device: Tensor  # the tokens
    tokens: Tensor
    logits: Tensor  # [rows, 1], of the sampled tokens: see Ops.sample
    logprobs: Logprobs | None
    wanted: Ints

    def sound_tokens(self) -> list[int]:
        pairs = zip(self.tokens.tolist(), self.logits.tolist(), strict=True)
        return [token if math.isfinite(logit) else SPOILED for token, (logit,) in pairs]

    def scores(self, first_row: int) -> dict[int, TokenScore]:
        if self.logprobs is None:
            return {}
        chosen, ids, values = (tensor.tolist() for tensor in self.logprobs)
        return {
            first_row + row: TokenScore(chosen[row], list(zip(ids[row], values[row], strict=True))[:top])
            for row, top in enumerate(self.wanted.tolist())
            if top != NO_LOGPROBS
        }


def _mix(x: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """SplitMix64's output function."""
    x = (x ^ x >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ x >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return x ^ x >> np.uint64(31)


def random_draws(seeds: NDArray[np.uint64], positions: Ints) -> NDArray[np.float64]:
    """Uniform in [0, 1). A function of seed and position alone, so a request can be replayed or resumed."""
    bits = _mix(_mix(seeds) + (positions + 1).astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15))
    return (bits >> np.uint64(11)).astype(np.float64) / 2**53


def _masks(guides: list[LogitsProcessor], grammars: Grammars) -> Ints:
    try:
        return grammars.masks([guide.matcher for guide in guides if guide.matcher])
    except Exception as error:
        if len(guides) != 1:  # Whose fault is it?
            return np.concatenate([_masks([guide], grammars) for guide in guides])
        guides[0].fault = error
        return np.full((1, grammars.masks([]).shape[1]), -1, np.int32)


def _edits(guides: dict[int, LogitsProcessor], grammars: Grammars) -> LogitsProcessorBatch:
    rows = sorted(guides, key=lambda row: guides[row].matcher is None)
    masks = _masks([guide for guide in guides.values() if guide.matcher], grammars)
    changes = [penalties.changes if (penalties := guides[row].penalties) else b"" for row in rows]
    starts = np.array([0, *accumulate(len(each) // CHANGE.itemsize for each in changes)], np.int32)
    return LogitsProcessorBatch(
        np.array(rows, np.int32), masks, np.frombuffer(b"".join(changes), CHANGE), starts
    )


def _sample_edited(ops: Ops, logits: Tensor, s: Sampling, edits: LogitsProcessorBatch) -> Tensor:
    """Edited rows are sampled apart: the others need no copy, and log-probabilities stay the model's."""
    rows, edited = edits.rows, ops.process_logits(logits, edits)
    if rows.tolist() == list(range(len(logits))):
        return ops.sample(edited, s)
    theirs = Sampling(s.temperature[rows], s.top_k[rows], s.top_p[rows], s.min_p[rows], s.draws[rows])
    temperature = s.temperature.copy()
    temperature[rows] = 0  # the cheapest way to pass over a row
    tokens = ops.sample(logits, replace(s, temperature=temperature))
    return tokens.index_copy_(0, ops.upload(rows).long(), ops.sample(edited, theirs))


def choose(
    ops: Ops, head: Callable[[Tensor], Tensor], hidden: Tensor, step: Step, grammars: Grammars
) -> list[Chosen]:
    c, positions = step.choices, step.batch.positions[step.batch.outputs]
    draws = random_draws(c.seeds, positions) if c.temperature.any() else np.zeros(len(positions))
    runs = []
    for first in range(0, len(positions), ops.logit_rows):
        rows = slice(first, first + ops.logit_rows)
        logits = head(hidden[rows])
        sampling = Sampling(c.temperature[rows], c.top_k[rows], c.top_p[rows], c.min_p[rows], draws[rows])
        if guides := {row - first: guide for row, guide in step.guides.items() if first <= row < rows.stop}:
            tokens = _sample_edited(ops, logits, sampling, _edits(guides, grammars))
        else:
            tokens = ops.sample(logits, sampling)
        sampled = ops.download(logits.gather(1, tokens.long().unsqueeze(1)))
        if c.targets[rows].max() != SAMPLE:
            targets = ops.upload(c.targets[rows])
            tokens = torch.where(targets == SAMPLE, tokens, targets)
        top = min(int(c.top_logprobs[rows].max()), logits.shape[1])
        logprobs = None
        if top != NO_LOGPROBS:
            logprobs = Logprobs(*map(ops.download, ops.logprobs(logits, tokens, top)))
        runs.append(Chosen(tokens, ops.download(tokens), sampled, logprobs, c.top_logprobs[rows]))
    return runs
