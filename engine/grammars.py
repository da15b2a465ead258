"""Compiles grammars with llguidance, on other threads, and computes their masks."""

import threading
from collections.abc import Collection, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from radixserve.ops.batch import Ints

if TYPE_CHECKING:
    from llguidance import LLExecutor, LLMatcher, LLTokenizer

KEPT = 128  # compiled grammars
COMPILERS = 2  # so that a slow grammar does not hold up the next


class Grammars:
    """Nothing is imported or built before the first grammar. Masks are computed on so many `threads`.

    Copies of a matcher share its lexer: the states that it has built, but also its lock and its failure.
    So a grammar is compiled once for each thread, and a request whose copy fails can have one of its own.
    """

    def __init__(self, folder: Path, vocab: int, eos_ids: Collection[int], threads: int) -> None:
        self._folder, self._vocab, self._eos_ids, self._threads = folder, vocab, eos_ids, threads
        self._compilers = ThreadPoolExecutor(COMPILERS, "grammar")
        self._kept: dict[tuple[str, int], Future[LLMatcher]] = {}  # longest unused first
        self._loading = threading.Lock()
        self._tokenizer: LLTokenizer | None = None
        self._executor: LLExecutor | None = None

    @property
    def eos_ids(self) -> list[int]:
        """The model's and the tokenizer's, once a grammar has been compiled."""
        return self._tokenizer.eos_tokens if self._tokenizer else []

    def compile(self, grammar: str, request_id: int, *, shared: bool) -> "Future[LLMatcher]":
        """A matcher at the grammar's start, to be copied. Asking for an unshared one drops the shared."""
        key = grammar, request_id % self._threads
        future = self._kept.pop(key, None)
        if not (shared and future) or future.cancelled():
            future = self._compilers.submit(self._compile, grammar)
        if shared:
            self._kept[key] = future
            if len(self._kept) > KEPT:
                del self._kept[next(iter(self._kept))]
        return future

    def masks(self, matchers: Sequence["LLMatcher"]) -> Ints:  # [matchers, words]
        """A matcher that is complete, or that fails, allows EOS alone."""
        words = -(-self._vocab // 32)
        if not (matchers and self._tokenizer):
            return np.empty((0, words), np.int32)
        masks = np.empty((len(matchers), -(-self._tokenizer.vocab_size // 32)), np.int32)
        address, size = masks.ctypes.data, masks.strides[0]
        if self._executor:
            rows = [(matcher, row) for row, matcher in enumerate(matchers)]
            self._executor.unsafe_compute_mask_ptr(rows, address, size, len(rows))
        else:
            for row, matcher in enumerate(matchers):
                matcher.unsafe_compute_mask_ptr(address + row * size, size)
        return masks[:, :words]

    def _compile(self, grammar: str) -> "LLMatcher":
        from llguidance import LLExecutor, LLMatcher, LLParserLimits

        with self._loading:
            if not self._tokenizer:
                self._executor = LLExecutor(self._threads) if self._threads > 1 else None
                self._tokenizer = self._load_tokenizer()
        limits = LLParserLimits(verbose_errors=False)
        matcher = LLMatcher(self._tokenizer, grammar, log_level=0, limits=limits)
        matcher.compute_bitmask()  # The first is the slowest, and some grammars fail only here.
        if matcher.is_error():
            error = matcher.get_error().removesuffix("\n<non-verbose/>")
            raise ValueError("it matches no text." if error.startswith("NoExtension") else error)
        return matcher

    def _load_tokenizer(self) -> "LLTokenizer":
        """Unlike compiling and masks, this holds the GIL: steps pause for it, once."""
        from llguidance.hf import from_tokenizer

        from radixserve.models.tokenizer import load_tokenizer  # The front end imports this module too.

        theirs = load_tokenizer(self._folder)
        # Either vocabulary may be the larger: models pad theirs, and tokenizers name images.
        known = len(theirs)
        eos_ids = sorted(i for i in {*self._eos_ids, theirs.eos_token_id} if i is not None and i < known)
        return from_tokenizer(theirs, max(self._vocab, known), eos_ids or None)
