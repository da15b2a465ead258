"""Every operation in plain PyTorch: the oracle for tests, and the fallback on other devices."""

import torch
from torch import Tensor
from torch.nn import functional

from radixserve.ops import host
from radixserve.ops.base import Ops
from radixserve.ops.batch import Batch, Ints, Sampling
from radixserve.ops.reference.delta_net import delta_net
from radixserve.ops.reference.weights import dequantize
from radixserve.ops.specs import (
    CLAMP,
    CLAMPED_SLOPE,
    Activation,
    DeltaHeads,
    DeltaWeights,
    Experts,
    Heads,
    Norm,
    Packed,
    Quantized,
)


def _normed(x: Tensor, norm: Norm | None) -> Tensor:
    return functional.rms_norm(x, x.shape[-1:], norm.weight, norm.eps) if norm else x


def _product(x: Tensor, packed: Packed, expert: int | slice = slice(None)) -> Tensor:
    weight = packed.weight[expert]
    if packed.encoding in ("mxfp4", "fp8") and packed.scales is not None:
        weight = dequantize(Quantized(packed.encoding, weight, packed.scales[expert]))
    y = functional.linear(x, weight.float(), None if packed.bias is None else packed.bias[expert])
    if not packed.gated:
        return y
    gates, values = y.chunk(2, dim=-1)
    match packed.activation:
        case "silu":
            return functional.silu(gates) * values
        case "gelu":
            return functional.gelu(gates, approximate="tanh") * values
        case "clamped":
            gates = gates.clamp(max=CLAMP)
            return gates * (CLAMPED_SLOPE * gates).sigmoid() * (values.clamp(-CLAMP, CLAMP) + 1)


def _rotated(x: Tensor, rotary: Tensor | None) -> Tensor:
    if rotary is None:
        return x
    cos, sin = rotary[:, None].chunk(2, dim=-1)
    pairs = cos.shape[-1]
    u, v, rest = x[..., :pairs], x[..., pairs : 2 * pairs], x[..., 2 * pairs :]
    return torch.cat([u * cos - v * sin, v * cos + u * sin, rest], dim=-1)


def _attended(q: Tensor, keys: Tensor, values: Tensor, visible: Tensor, sinks: Tensor | None) -> Tensor:
    """Each of [heads, tokens, dim]. A sink is one more key, with a fixed score and no value."""
    bias = torch.where(visible, 0.0, -torch.inf)
    if sinks is not None:
        keys, values = (functional.pad(x, (0, 0, 0, 1)) for x in (keys, values))
        bias = functional.pad(bias, (0, 1)).repeat(len(q), 1, 1)
        bias[..., -1] = sinks[:, None]
    return functional.scaled_dot_product_attention(q, keys, values, bias, scale=1, enable_gqa=True)


def _sample_row(logits: Tensor, sampling: Sampling, row: int) -> Tensor:
    if sampling.temperature[row] == 0 or not logits.max().isfinite():  # Both count NaN as the highest.
        return logits.argmax()
    odds = ((logits - logits.max()).double() / float(sampling.temperature[row])).exp()
    ranked = odds.sort(descending=True).values[: int(sampling.top_k[row]) or None]
    kept = (ranked.cumsum(0) - ranked <= float(sampling.top_p[row]) * ranked.sum()).sum()
    floor = ranked[kept - 1].clamp(min=float(sampling.min_p[row]))
    running = (odds * (odds >= floor)).cumsum(0)
    return (running <= float(sampling.draws[row]) * running[-1]).sum()


class ReferenceOps(Ops):
    name = numerics = "reference kernels"

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device, self.dtype = device, dtype

    def _indices(self, array: Ints) -> Tensor:
        return torch.from_numpy(array).to(self.device, torch.long)

    def free_memory(self) -> int:
        return torch.cuda.mem_get_info()[0] if self.device.type == "cuda" else host.free_memory()

    def pack(
        self,
        weight: Tensor | Quantized,
        bias: Tensor | None = None,
        *,
        gated: bool = False,
        activation: Activation = "silu",
    ) -> Packed:
        outputs, inputs = weight.shape[-2] // (1 + gated), weight.shape[-1]
        if bias is not None:
            bias = bias.to(self.device, torch.float32, copy=True)
        if isinstance(weight, Quantized):
            data, scales = (x.to(self.device, copy=True) for x in (weight.data, weight.scales))
            return Packed(data, bias, inputs, outputs, gated, activation, weight.encoding, scales)
        return Packed(weight.to(self.device, self.dtype, copy=True), bias, inputs, outputs, gated, activation)

    def embed(self, table: Packed, batch: Batch, scale: float = 1) -> Tensor:
        return table.weight[self._indices(batch.token_ids)].float() * scale

    def rotary(self, frequencies: Tensor, batch: Batch, scale: float = 1) -> Tensor:
        angles = torch.outer(self._indices(batch.positions).float(), frequencies)
        return torch.cat([angles.cos(), angles.sin()], dim=-1) * scale

    def linear(
        self, x: Tensor, weight: Packed, *, norm: Norm | None = None, residual: Tensor | None = None
    ) -> Tensor:
        y = _product(_normed(x, norm), weight)
        return y if residual is None else residual + y

    def add_normed(self, x: Tensor, norm: Norm, residual: Tensor) -> Tensor:
        return residual + _normed(x, norm)

    def experts(
        self,
        x: Tensor,
        logits: Tensor,
        experts: Experts,
        *,
        norm: Norm | None = None,
        shared: Tensor | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        x, logits, gate = _normed(x, norm), logits[:, : experts.count], logits[:, experts.count :]
        chosen = logits.argsort(dim=1, descending=True, stable=True)[:, : experts.chosen]
        before = after = torch.ones_like(chosen)
        match experts.weighting:
            case "softmax":
                after = logits.softmax(1).gather(1, chosen)
            case "renormalised":
                after = logits.gather(1, chosen).softmax(1)
            case "sigmoid":
                before = logits.gather(1, chosen).sigmoid()
        y = torch.zeros_like(x)
        for expert in sorted(set(chosen.flatten().tolist())):
            rows, rank = (chosen == expert).nonzero().T
            inner = _product(x[rows] * before[rows, rank, None], experts.gate_up, expert)
            y[rows] += _product(inner, experts.down, expert) * after[rows, rank, None]
        if shared is not None:
            y += shared * gate.sigmoid() if gate.shape[1] else shared
        return y if residual is None else residual + y

    def delta_net(
        self, qkvz: Tensor, ba: Tensor, heads: DeltaHeads, weights: DeltaWeights, store: Tensor, batch: Batch
    ) -> Tensor:
        return delta_net(qkvz, ba, heads, weights, store, batch)

    def attention(
        self,
        qkv: Tensor,
        rotary: Tensor | None,
        heads: Heads,
        store: Tensor,
        batch: Batch,
        *,
        query_norm: Norm | None = None,
        key_norm: Norm | None = None,
        sinks: Tensor | None = None,
        outputs_only: bool = False,
    ) -> Tensor:
        split = [heads.queries, heads.keys, heads.keys, heads.queries * heads.gated]
        q, k, v, gates = qkv.view(len(qkv), -1, heads.dim).split_with_sizes(split, dim=1)
        q, k = _rotated(_normed(q, query_norm), rotary), _rotated(_normed(k, key_norm), rotary)
        periods = self._indices(batch.positions + 1)[:, None, None] // heads.growth_period
        q = q * heads.score_scale * (1 + heads.growth * periods.float().log1p())
        table = batch.tables[heads.pool]
        written = table.slots[table.starts[batch.sequences] + batch.positions]
        store[self._indices(written)] = torch.stack([k, v], dim=1).to(self.dtype)

        out = torch.empty_like(q)
        for sequence, start in enumerate(table.starts):
            (rows,) = (batch.sequences == sequence).nonzero()
            mine, positions = slice(rows[0], rows[-1] + 1), batch.positions[rows]
            end = positions[-1] + 1
            window = heads.window or end
            oldest = positions // window * window if heads.chunked else positions + 1 - window
            first = max(oldest[0], 0)
            slots = self._indices(table.slots[start + first : start + end])
            keys, values = store[slots].float().permute(1, 2, 0, 3)
            at = torch.arange(first, end, device=self.device)
            visible = (at >= self._indices(oldest)[:, None]) & (at <= self._indices(positions)[:, None])
            out[mine] = _attended(q[mine].transpose(0, 1), keys, values, visible, sinks).transpose(0, 1)
        if heads.gated:
            out *= gates.sigmoid()
        return self.take_outputs(out.flatten(1), batch) if outputs_only else out.flatten(1)

    def take_outputs(self, x: Tensor, batch: Batch) -> Tensor:
        return x[self._indices(batch.outputs)]

    def sample(self, logits: Tensor, sampling: Sampling) -> Tensor:
        return torch.stack([_sample_row(row, sampling, i) for i, row in enumerate(logits)]).int()
