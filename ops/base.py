"""The interface between models and devices."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from radixserve.ops.batch import Batch, Ints, Sampling
from radixserve.ops.logits_processing import LogitsProcessorBatch, edited
from radixserve.ops.specs import Activation, DeltaHeads, DeltaWeights, Experts, Heads, Norm, Packed, Quantized

Forward = Callable[[Batch], Tensor]


class Logprobs(NamedTuple):
    chosen: Tensor  # [rows]
    top_ids: Tensor  # [rows, top], likeliest first
    top_values: Tensor  # [rows, top]


class Ops(ABC):
    """Operations on activations of [rows, width], in a precision of the device's choice."""

    name: str
    numerics: str  # what decides the last bits of its results
    exact = False  # whether those are the same in any batch
    device: torch.device
    dtype: torch.dtype  # of weights and slots
    asynchronous = False  # whether operations return before they are done
    multiplies_int8 = False
    prefill_tokens = 256  # in a step: enough to reach full speed, and no more, since streams wait for them
    transfer_bytes = 64 << 20  # loaded from a tier in a step
    logit_rows = 96  # held at once: enough to hide reading the head

    @abstractmethod
    def free_memory(self) -> int:
        """Bytes that can still be allocated on the device."""

    def pool_bytes(self, free: int, activations: int) -> int:
        """What pools take by default, of the bytes `free` after loading. A step holds so many numbers."""
        return free // 2

    @abstractmethod
    def pack(
        self,
        weight: Tensor | Quantized,
        bias: Tensor | None = None,
        *,
        gated: bool = False,
        activation: Activation = "silu",
    ) -> Packed:
        """Copy a weight of [outputs, inputs] to the device. If gated, its first half is the gates.

        Experts' weights and biases have one more axis in front. A quantized weight keeps its size.
        """

    def pack_int8(
        self,
        weight: Tensor,
        bias: Tensor | None = None,
        *,
        gated: bool = False,
        activation: Activation = "silu",
    ) -> Packed:
        """As `pack`, but rounded to 8 bits, and so are the rows it multiplies. Only if `multiplies_int8`."""
        raise NotImplementedError

    def slot_bytes(self, heads: Heads) -> int:
        """The size of one slot in one layer."""
        return 2 * heads.keys * heads.dim * self.dtype.itemsize

    def allocate_slots(self, heads: Heads, count: int) -> Tensor:
        """One layer's keys and values."""
        return torch.empty(count, 2, heads.keys, heads.dim, device=self.device, dtype=self.dtype)

    def copy_slots(self, store: Tensor, source: Tensor, target: Tensor) -> None:
        """Copy slots within one layer's store."""
        store[target] = store[source]

    def allocate_states(self, heads: DeltaHeads, count: int) -> Tensor:
        """One layer's states, a row each, laid out as delta_net likes."""
        return torch.empty(count, heads.state_size, device=self.device, dtype=torch.float32)

    def copy_state(self, stores: Tensor, source: int, target: int) -> None:
        """Copy a state in each of the stores, which are [layers, states, size]."""
        stores[:, target] = stores[:, source]

    def read_slots(self, stores: Sequence[Tensor], slots: Ints) -> Tensor:
        """The bytes of slots or states, as [slots, stores, bytes] on the host. As `download`, for waiting."""
        index = self.upload(slots)
        return self.download(torch.stack([store[index] for store in stores], 1).flatten(2).view(torch.uint8))

    def write_slots(self, stores: Sequence[Tensor], slots: Ints, data: Tensor) -> None:
        """Put back bytes that `read_slots` gave, and that have been through `stage`."""
        index, data = self.upload(slots), data.to(self.device, non_blocking=True)
        rows = data.view(stores[0].dtype).view(len(slots), len(stores), *stores[0].shape[1:])
        for layer, store in enumerate(stores):
            store[index] = rows[:, layer]

    def stage(self, data: Tensor) -> Tensor:
        """The same bytes, where the device can fetch them without the host's waiting. For any thread."""
        return data

    @abstractmethod
    def embed(self, table: Packed, batch: Batch, scale: float = 1) -> Tensor:
        """Each token's row of the table, which is not quantized, times `scale`."""

    @abstractmethod
    def rotary(self, frequencies: Tensor, batch: Batch, scale: float = 1) -> Tensor:
        """Each token's cosines, then its sines, times `scale`."""

    @abstractmethod
    def linear(
        self, x: Tensor, weight: Packed, *, norm: Norm | None = None, residual: Tensor | None = None
    ) -> Tensor:
        """residual + norm(x) @ weight + bias. A gated weight joins its halves by its activation.

        The result may take the residual's memory.
        """

    @abstractmethod
    def add_normed(self, x: Tensor, norm: Norm, residual: Tensor) -> Tensor:
        """residual + norm(x). The result may take the residual's memory."""

    @abstractmethod
    def experts(
        self,
        x: Tensor,
        logits: Tensor,  # [tokens, experts], and one more column if the shared expert has a gate
        experts: Experts,
        *,
        norm: Norm | None = None,
        shared: Tensor | None = None,  # the shared expert's result, to be scaled by sigmoid(its gate)
        residual: Tensor | None = None,
    ) -> Tensor:
        """residual + shared + the weighted results of each token's chosen experts on norm(x).

        Of experts that tie, the first is chosen. The result may take the residual's memory.
        """

    @abstractmethod
    def delta_net(
        self,
        qkvz: Tensor,  # [tokens, heads.channels + values * value_dim]: all q, all k, all v, all z
        ba: Tensor,  # [tokens, 2 * values]: all b, all a
        heads: DeltaHeads,
        weights: DeltaWeights,
        store: Tensor,
        batch: Batch,
    ) -> Tensor:  # [tokens, values * value_dim]
        """A gated delta net, from its convolution to its gated norm. It advances `batch.states`."""

    @abstractmethod
    def attention(
        self,
        qkv: Tensor,  # [tokens, (queries + 2 * keys) * dim], and if gated, queries * dim gates
        rotary: Tensor | None,
        heads: Heads,
        store: Tensor,
        batch: Batch,
        *,
        query_norm: Norm | None = None,
        key_norm: Norm | None = None,
        sinks: Tensor | None = None,  # [queries] float32 logits, in the softmax's denominator alone
        outputs_only: bool = False,
    ) -> Tensor:
        """Norm and rotate, write all keys and values to their slots, and attend causally.

        A slot that lies before the window of each of its sequence's queries may be -1, and is never read.
        """

    @abstractmethod
    def take_outputs(self, x: Tensor, batch: Batch) -> Tensor:
        """The rows of `batch.outputs`."""

    def process_logits(self, logits: Tensor, edits: LogitsProcessorBatch) -> Tensor:  # [edits.rows, vocab]
        """Edited copies of some rows, in float32."""
        return torch.from_numpy(edited(logits.cpu().numpy(), edits)).to(self.device)

    @abstractmethod
    def sample(self, logits: Tensor, sampling: Sampling) -> Tensor:
        """An int32 token for each row. Tokens that tie with the last one kept are kept too.

        A row that has NaN or +inf, or nothing but -inf, gets a token with such a logit. So that one logit,
        or its log-probability, tells whether the row is sound.
        """

    def logprobs(self, logits: Tensor, tokens: Tensor, top: int) -> Logprobs:
        """The log-softmax at `tokens`, and its `top` highest values."""
        values = logits.log_softmax(dim=-1, dtype=torch.float32)
        best = values.topk(top)
        return Logprobs(values.gather(1, tokens.long()[:, None])[:, 0], best.indices.int(), best.values)

    def upload(self, array: Ints) -> Tensor:
        return torch.from_numpy(array).to(self.device)

    def download(self, x: Tensor) -> Tensor:
        """A copy on the host, which holds x's values once a later fence has been waited for."""
        return x.cpu()

    def fence(self) -> Callable[[], None]:
        """A function that waits for the operations so far, and for none that come later."""
        return lambda: None

    def fill_in(self, batch: Batch, sampled: Tensor) -> Batch:
        """The batch to run next, in which a token id of -1 - r stands for sampled[r]."""
        token_ids, unknown = batch.token_ids.copy(), batch.token_ids < 0
        token_ids[unknown] = sampled.cpu().numpy()[-1 - token_ids[unknown]]
        return replace(batch, token_ids=token_ids)

    def call(self, function: Callable[[Tensor], None], x: Tensor) -> None:
        """Let Python change x in place in the middle of a forward pass, as a collective does."""
        function(x)

    def compile(self, forward: Forward, max_tokens: int, max_sequences: int) -> Forward:
        """A faster `forward`, whose result holds until the next call.

        `forward` must reach tensors and the batch only through these operations.
        """
        return forward
