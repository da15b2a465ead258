"""Tokenizes a chat's text in chunks, and takes from the memo each chunk that was tokenized before.

A chunk starts at one of the tokenizer's separators, such as <|im_start|>. No token spans that place, so the
chunks' tokens add up to the tokens of the whole text, whatever template wrote it.
"""

from bisect import bisect_right
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from radixserve.prefix import TOKEN_BYTES
from radixserve.server.text.memo import MemoView
from radixserve.server.text.tokenizer import Tokenizer

CHUNK_CHARACTERS = 2048  # A chunk ends at the first separator after this many characters.


class ChatEncoder:
    """Tokenizes one request's texts, and adds no special tokens: a chat template writes its own."""

    def __init__(self, tokenizer: Tokenizer, memo: MemoView) -> None:
        self._tokenizer, self._memo = tokenizer, memo
        self._chunks: dict[str, list[str]] = {}

    def encode(self, text: str, check: Callable[[str], None] | None = None) -> NDArray[np.int32]:
        """Return the tokens of `text`. `check` first gets the text that is not in the memo, and may raise."""
        return np.frombuffer(b"".join(self._tokens(self._split(text), check)), np.int32)

    def tokens_before(self, text: str, offset: int) -> int:
        """Count the tokens of `text` that end at or before `offset`."""
        chunks, index = self._split(text), 0
        while index < len(chunks) - 1 and offset >= len(chunks[index]):
            offset, index = offset - len(chunks[index]), index + 1
        if (found := self._memo.get(key := ("ends", chunks[index]))) is None:
            ends = self._tokenizer.token_ends(chunks[index], add_special_tokens=False)
            self._memo.put(key, found := (np.array(ends, np.int32),))
        return sum(map(len, self._tokens(chunks[:index]))) // TOKEN_BYTES + bisect_right(found[0], offset)

    def _tokens(self, chunks: list[str], check: Callable[[str], None] | None = None) -> list[bytes]:
        """Return each chunk's tokens, as the bytes of their int32 ids."""
        missing = [chunk for chunk in chunks if self._memo.get(("ids", chunk)) is None]
        if missing:
            if check:
                check("".join(missing))
            for chunk, ids in zip(missing, self._tokenizer.encode_batch(missing), strict=True):
                self._memo.put(("ids", chunk), (np.array(ids, np.int32).tobytes(),))
        return [self._memo.get(("ids", chunk))[0] for chunk in chunks]

    def _split(self, text: str) -> list[str]:
        if text not in self._chunks:
            chunks, start, separators = [], 0, self._tokenizer.separators
            while separators and (found := separators.search(text, start + CHUNK_CHARACTERS)):
                chunks.append(text[start : found.start()])
                start = found.start()
            self._chunks[text] = [*chunks, text[start:]]
        return self._chunks[text]
