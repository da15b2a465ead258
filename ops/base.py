"""The interface between models and devices."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from radixserve.ops.batch import Batch, Sampling

Forward = Callable[[Batch], Tensor]


@dataclass(frozen=True)
class Packed:
    """A linear layer's weights, in a layout that only the Ops that packed them knows."""

    weight: Tensor
    bias: Tensor | None
    inputs: int
    outputs: int
    gated: bool


@dataclass(frozen=True)
class Norm:
    """An RMSNorm."""

    weight: Tensor  # float32
    eps: float


@dataclass(frozen=True)
class Heads:
    """The shape of an attention layer, and the pool whose slot table it follows."""

    queries: int
    keys: int
    dim: int
    pool: str = "full"


class Logprobs(NamedTuple):
    chosen: Tensor  # [rows]
    top_ids: Tensor  # [rows, top], likeliest first
    top_values: Tensor  # [rows, top]


class Ops(ABC):
    """Operations on float32 activations of [rows, width]. `dtype` is that of weights and slots."""

    name: str
    device: torch.device
    dtype: torch.dtype

    @abstractmethod
    def free_memory(self) -> int:
        """Bytes that can still be allocated on the device."""

    @abstractmethod
    def pack(self, weight: Tensor, bias: Tensor | None = None, *, gated: bool = False) -> Packed:
        """Copy a weight of [outputs, inputs] to the device. If gated, its first half is the gates."""

    @abstractmethod
    def slot_bytes(self, heads: Heads) -> int:
        """The size of one slot in one layer."""

    @abstractmethod
    def allocate_slots(self, heads: Heads, count: int) -> Tensor:
        """One layer's keys and values."""

    @abstractmethod
    def copy_slots(self, store: Tensor, source: Tensor, target: Tensor) -> None:
        """Copy slots within one layer's store."""

    @abstractmethod
    def embed(self, table: Packed, batch: Batch) -> Tensor:
        """Each token's row of the table."""

    @abstractmethod
    def rotary(self, frequencies: Tensor, batch: Batch) -> Tensor:
        """Each token's cosines, then its sines."""

    @abstractmethod
    def linear(
        self, x: Tensor, weight: Packed, *, norm: Norm | None = None, residual: Tensor | None = None
    ) -> Tensor:
        """residual + norm(x) @ weight + bias. A gated weight gives silu(gates) * values."""

    @abstractmethod
    def attention(
        self,
        qkv: Tensor,  # [tokens, (queries + 2 * keys) * dim]
        rotary: Tensor,
        heads: Heads,
        store: Tensor,
        batch: Batch,
        *,
        query_norm: Norm | None = None,
        key_norm: Norm | None = None,
        outputs_only: bool = False,
    ) -> Tensor:
        """Norm and rotate, write all keys and values to their slots, and attend causally."""

    @abstractmethod
    def take_outputs(self, x: Tensor, batch: Batch) -> Tensor:
        """The rows of `batch.outputs`."""

    @abstractmethod
    def sample(self, logits: Tensor, sampling: Sampling) -> Tensor:
        """An int32 token for each row. Tokens that tie with the last one kept are kept too."""

    @abstractmethod
    def logprobs(self, logits: Tensor, tokens: Tensor, top: int) -> Logprobs:
        """The log-softmax at `tokens`, and its `top` highest values."""

    def call(self, function: Callable[[Tensor], None], x: Tensor) -> None:
        """Let Python change x in place in the middle of a forward pass, as a collective does."""
        function(x)

    def compile(self, forward: Forward, max_tokens: int) -> Forward:
        """A faster `forward`, whose result holds until the next call.

        `forward` must reach tensors and the batch only through these operations.
        """
        return forward
