"""Matrix products."""

from typing import NamedTuple

import torch
from torch import Tensor

from radixserve.models import matrices
from radixserve.models.layers.norm import RMSNorm
from radixserve.models.layers.parts import Indivisible, Parts
from radixserve.models.matrices import Matrix, Rows
from radixserve.models.weights import Weights
from radixserve.ops.specs import GROUP, Activation, Encoding, Packed


class Source(NamedTuple):
    """A projection in the checkpoint, and the rows that this shard takes from it, in their new order."""

    name: str
    outputs: int
    rows: Rows

    @staticmethod
    def whole(name: str, outputs: int) -> "Source":
        return Source(name, outputs, range(outputs))


class Linear:
    """One product for several projections. With `activation`, the first half of its rows gate the rest.

    With only some of the `columns` it gives a partial sum, and the shard that has column 0 adds the bias.
    An `exact` one is never rounded to int8.
    """

    packed: Packed

    def __init__(
        self,
        parts: Parts,
        inputs: int,
        sources: list[Source],
        encoding: Encoding | None = None,
        *,
        columns: range | None = None,
        bias: bool = False,
        activation: Activation | None = None,
        exact: bool = False,
    ) -> None:
        self._ops, self._inputs, self._sources, self._encoding = parts.ops, inputs, sources, encoding
        self._columns, self._activation = columns or range(inputs), activation
        self._bias = bias and self._columns.start == 0
        if encoding and self._columns.start % GROUP[encoding]:
            raise Indivisible(f"Ranks would cut through the {encoding} groups of {sources[0].name}.")
        self.outputs = sum(len(source.rows) for source in sources)
        self._int8 = parts.int8 and not (exact or encoding)
        dtype = torch.int8 if self._int8 else self._ops.dtype
        row = matrices.row_bytes(len(self._columns), encoding, dtype) + 4 * (self._bias + self._int8)
        self.size = self.outputs * row
        parts.loadable.append(self)
        parts.multiplied += self.outputs * len(self._columns)

    def load(self, weights: Weights) -> None:
        matrix, bias = self._read_matrix(weights), self._read_bias(weights) if self._bias else None
        gated, activation = bool(self._activation), self._activation or "silu"
        if self._int8:
            self.packed = self._ops.pack_int8(
                matrices.plain(matrix), bias, gated=gated, activation=activation
            )
        else:
            self.packed = self._ops.pack(matrix, bias, gated=gated, activation=activation)

    def __call__(self, x: Tensor, *, norm: RMSNorm | None = None, residual: Tensor | None = None) -> Tensor:
        return self._ops.linear(x, self.packed, norm=norm.packed if norm else None, residual=residual)

    def _read_matrix(self, weights: Weights) -> Matrix:
        return matrices.join([self._piece(weights, source) for source in self._sources])

    def _read_bias(self, weights: Weights) -> Tensor:
        return torch.cat(
            [weights.read(f"{s.name}.bias", (s.outputs,))[matrices.index(s.rows)] for s in self._sources]
        )

    def _piece(self, weights: Weights, source: Source) -> Matrix:
        matrix = weights.matrix(f"{source.name}.weight", (source.outputs, self._inputs), self._encoding)
        return self._placed(matrix, source.rows)

    def _placed(self, matrix: Matrix, rows: Rows) -> Matrix:
        """A piece goes from the mapped file straight to the device, and is joined to the others there."""
        return matrices.apply(lambda x: x.to(self._ops.device), matrices.take(matrix, rows, self._columns))
