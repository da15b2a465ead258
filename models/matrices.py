"""Cuts and joins matrices of [..., outputs, inputs], whether they are quantized or not."""

import itertools
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from radixserve.errors import LoadError
from radixserve.ops.reference.weights import dequantize
from radixserve.ops.specs import GROUP, Encoding, Quantized

Matrix = Tensor | Quantized
Rows = range | Tensor


def row_bytes(inputs: int, encoding: Encoding | None, dtype: torch.dtype) -> int:
    if encoding is None:
        return inputs * dtype.itemsize
    groups = -(-inputs // GROUP[encoding])
    return inputs // 2 + groups if encoding == "mxfp4" else inputs + 4 * groups


def plain(matrix: Matrix) -> Tensor:
    return dequantize(matrix) if isinstance(matrix, Quantized) else matrix


def apply(change: Callable[[Tensor], Tensor], matrix: Matrix) -> Matrix:
    """For changes that keep each row whole."""
    if isinstance(matrix, Quantized):
        return Quantized(matrix.encoding, change(matrix.data), change(matrix.scales))
    return change(matrix)


def index(rows: Rows) -> slice | Tensor:
    """A slice copies nothing."""
    return slice(rows.start, rows.stop, rows.step) if isinstance(rows, range) else rows


def take(matrix: Matrix, rows: Rows, columns: range) -> Matrix:
    """If the matrix is quantized, the columns start where a group does."""
    matrix = apply(lambda x: x[..., index(rows), :], matrix)
    if not isinstance(matrix, Quantized):
        return matrix[..., index(columns)]
    group, per_byte = GROUP[matrix.encoding], matrix.shape[-1] // matrix.data.shape[-1]
    data = matrix.data[..., columns.start // per_byte : columns.stop // per_byte]
    scales = matrix.scales[..., columns.start // group : -(-columns.stop // group)]
    return Quantized(matrix.encoding, data, scales)


def join(matrices: list[Matrix]) -> Matrix:
    """Their rows as one contiguous matrix, which is quantized only if they all are."""
    if len(matrices) == 1:
        return apply(Tensor.contiguous, matrices[0])
    quantized = [matrix for matrix in matrices if isinstance(matrix, Quantized)]
    if len(quantized) < len(matrices):
        return torch.cat([plain(matrix) for matrix in matrices], -2).contiguous()
    data, scales = torch.cat([q.data for q in quantized], -2), torch.cat([q.scales for q in quantized], -2)
    return Quantized(quantized[0].encoding, data, scales)


def stack(matrices: Iterator[Matrix], count: int) -> Matrix:
    """Takes them one at a time, so that they are never all held twice."""
    first = next(matrices)
    result = apply(lambda x: x.new_empty(count, *x.shape), first)
    for position, matrix in enumerate(itertools.chain([first], matrices)):
        if isinstance(result, Quantized) and isinstance(matrix, Quantized):
            result.data[position], result.scales[position] = matrix.data, matrix.scales
        elif isinstance(result, Tensor):
            result[position] = plain(matrix)
        else:
            raise LoadError("A layer's experts must all be quantized, or none of them.")
    return result
