"""The embedding and the output head."""

from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from radixserve.models.layers.context import BuildContext
from radixserve.models.layers.linear import Linear, Projection
from radixserve.models.layers.norm import RMSNorm
from radixserve.models.weights import Weights
from radixserve.ops.batch import Batch, Ints
from radixserve.ops.formats import Matrix, WeightFormat

Ids = TypeVar("Ids", Ints, Tensor)

ALIGN_ROWS = 8  # cuBLAS takes slower kernels for a result whose rows are not a multiple of 16 bytes.


class Vocabulary(Linear):
    """A matrix with a row for each token, used as the embedding, as the output head, or as both.

    Ranks split the rows. Each rank pads its share to a common size, with at least one row of zeros.
    """

    def __init__(self, ctx: BuildContext, name: str, format: WeightFormat) -> None:
        self._shard, self._mine = ctx.shard, ctx.shard.span(ctx.model.vocab)
        super().__init__(ctx, ctx.model.hidden, [Projection(name, ctx.model.vocab, self._mine)], format)
        self._counts = list(map(len, self._shard.spans(ctx.model.vocab)))
        if self._shard.size > 1:
            rows = (max(self._counts) // ALIGN_ROWS + 1) * ALIGN_ROWS
            self.size, self.outputs = self.size // self.outputs * rows, rows

    def rows_of(self, ids: Ids) -> Ids:
        """Map token ids to this rank's rows. A token that another rank holds gets a row of zeros.

        Negative ids are placeholders for tokens that are still being sampled, and stay as they are.
        """
        where: Any = torch.where if isinstance(ids, Tensor) else np.where
        first, stop = self._mine.start, self._mine.stop
        rows: Ids = where(ids < 0, ids, where((ids >= first) & (ids < stop), ids - first, stop - first))
        return rows

    def embed(self, batch: Batch, scale: float) -> Tensor:  # [tokens, hidden]
        """Look up the batch's tokens, whose ids have been through `rows_of`."""
        x = self._ops.embed(self.packed, batch, scale)
        if self._shard.all_reduce:
            self._ops.call(self._shard.all_reduce, x)
        return x

    def logits(self, hidden: Tensor, norm: RMSNorm) -> Tensor:  # [rows, hidden] to [rows, vocab]
        """The logits of the normed hidden states. Only rank 0 gets those of the whole vocabulary."""
        logits = self(hidden, norm=norm)
        return self._shard.gather(logits, self._counts) if self._shard.gather else logits

    def _read_matrix(self, weights: Weights) -> Matrix:
        matrix, zeros = super()._read_matrix(weights), self.outputs - len(self._mine)
        return matrix.map(lambda x: torch.cat([x, x.new_zeros(zeros, x.shape[1])])) if zeros else matrix
