"""The embedding and the output head."""

from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from radixserve.models import matrices
from radixserve.models.description import ModelConfig
from radixserve.models.layers.linear import Linear, Source
from radixserve.models.layers.norm import RMSNorm
from radixserve.models.layers.parts import Parts
from radixserve.models.matrices import Matrix
from radixserve.models.weights import Weights
from radixserve.ops.batch import Batch, Ints

Ids = TypeVar("Ids", Ints, Tensor)

ALIGN_ROWS = 8  # cuBLAS takes slower kernels for a result whose rows are not a multiple of 16 bytes


class Vocabulary(Linear):
    """A row for each token. Shards split them, and fill up to one size with at least one row of zeros."""

    def __init__(self, parts: Parts, c: ModelConfig, name: str, *, exact: bool = False) -> None:
        self._shard, self._mine = parts.shard, parts.shard.span(c.vocab)
        super().__init__(parts, c.hidden, [Source(name, c.vocab, self._mine)], exact=exact)
        self._counts = list(map(len, self._shard.spans(c.vocab)))
        if self._shard.size > 1:
            rows = (max(self._counts) // ALIGN_ROWS + 1) * ALIGN_ROWS
            self.size, self.outputs = self.size // self.outputs * rows, rows

    def rows_of(self, ids: Ids) -> Ids:
        """Another shard's token gets a row of zeros. Negative ids, which stand for later ones, stay."""
        where: Any = torch.where if isinstance(ids, Tensor) else np.where
        first, stop = self._mine.start, self._mine.stop
        rows: Ids = where(ids < 0, ids, where((ids >= first) & (ids < stop), ids - first, stop - first))
        return rows

    def embed(self, batch: Batch, scale: float) -> Tensor:
        """The batch's token ids are `rows_of` the real ones."""
        x = self._ops.embed(self.packed, batch, scale)
        if self._shard.all_reduce:
            self._ops.call(self._shard.all_reduce, x)
        return x

    def logits(self, hidden: Tensor, norm: RMSNorm) -> Tensor:
        """Only the first shard gets them all."""
        logits = self(hidden, norm=norm)
        return self._shard.gather(logits, self._counts) if self._shard.gather else logits

    def _read_matrix(self, weights: Weights) -> Matrix:
        matrix, zeros = super()._read_matrix(weights), self.outputs - len(self._mine)
        return functional.pad(matrices.plain(matrix), (0, 0, 0, zeros)) if zeros else matrix
