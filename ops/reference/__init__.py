"""Every operation in plain PyTorch: the oracle for tests, and the fallback on other devices."""

import torch
from torch import Tensor
from torch.nn import functional

from radixserve.ops import host
from radixserve.ops.base import Heads, Norm, Ops, Packed
from radixserve.ops.batch import Batch, Ints, Sampling


def _normed(x: Tensor, norm: Norm | None) -> Tensor:
    return functional.rms_norm(x, x.shape[-1:], norm.weight, norm.eps) if norm else x


def _rotated(x: Tensor, rotary: Tensor) -> Tensor:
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
    return functional.scaled_dot_product_attention(q, keys, values, bias, enable_gqa=True)


def _sample_row(logits: Tensor, sampling: Sampling, row: int) -> Tensor:
    if sampling.temperature[row] == 0:
        return logits.argmax()
    odds = ((logits - logits.max()).double() / float(sampling.temperature[row])).exp()
    ranked = odds.sort(descending=True).values[: int(sampling.top_k[row]) or None]
    kept = (ranked.cumsum(0) - ranked <= float(sampling.top_p[row]) * ranked.sum()).sum()
    floor = ranked[kept - 1].clamp(min=float(sampling.min_p[row]))
    running = (odds * (odds >= floor)).cumsum(0)
    return (running <= float(sampling.draws[row]) * running[-1]).sum()


class ReferenceOps(Ops):
    name = "reference kernels"

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device, self.dtype = device, dtype

    def _indices(self, array: Ints) -> Tensor:
        return torch.from_numpy(array).to(self.device, torch.long)

    def free_memory(self) -> int:
        return torch.cuda.mem_get_info()[0] if self.device.type == "cuda" else host.free_memory()

    def pack(self, weight: Tensor, bias: Tensor | None = None, *, gated: bool = False) -> Packed:
        outputs, inputs = weight.shape
        if bias is not None:
            bias = bias.to(self.device, torch.float32, copy=True)
        weight = weight.to(self.device, self.dtype, copy=True)
        return Packed(weight, bias, inputs, outputs // 2 if gated else outputs, gated)

    def embed(self, table: Packed, batch: Batch) -> Tensor:
        return table.weight[self._indices(batch.token_ids)].float()

    def rotary(self, frequencies: Tensor, batch: Batch) -> Tensor:
        angles = torch.outer(self._indices(batch.positions).float(), frequencies)
        return torch.cat([angles.cos(), angles.sin()], dim=-1)

    def linear(
        self, x: Tensor, weight: Packed, *, norm: Norm | None = None, residual: Tensor | None = None
    ) -> Tensor:
        y = functional.linear(_normed(x, norm), weight.weight.float(), weight.bias)
        if weight.gated:
            gates, values = y.chunk(2, dim=-1)
            y = functional.silu(gates) * values
        return y if residual is None else residual + y

    def attention(
        self,
        qkv: Tensor,
        rotary: Tensor,
        heads: Heads,
        store: Tensor,
        batch: Batch,
        *,
        query_norm: Norm | None = None,
        key_norm: Norm | None = None,
        sinks: Tensor | None = None,
        outputs_only: bool = False,
    ) -> Tensor:
        split = [heads.queries, heads.keys, heads.keys]
        q, k, v = qkv.view(len(qkv), -1, heads.dim).split_with_sizes(split, dim=1)
        q, k = _rotated(_normed(q, query_norm), rotary), _rotated(_normed(k, key_norm), rotary)
        table = batch.tables[heads.pool]
        written = table.slots[table.starts[batch.sequences] + batch.positions]
        store[self._indices(written)] = torch.stack([k, v], dim=1).to(self.dtype)

        out = torch.empty_like(q)
        for sequence, start in enumerate(table.starts):
            (rows,) = (batch.sequences == sequence).nonzero()
            mine, positions = slice(rows[0], rows[-1] + 1), batch.positions[rows]
            end = positions[-1] + 1
            window = heads.window or end
            first = max(positions[0] + 1 - window, 0)
            slots = self._indices(table.slots[start + first : start + end])
            keys, values = store[slots].float().permute(1, 2, 0, 3)
            ages = self._indices(positions)[:, None] - torch.arange(first, end, device=self.device)
            visible = (ages >= 0) & (ages < window)
            out[mine] = _attended(q[mine].transpose(0, 1), keys, values, visible, sinks).transpose(0, 1)
        return self.take_outputs(out.flatten(1), batch) if outputs_only else out.flatten(1)

    def take_outputs(self, x: Tensor, batch: Batch) -> Tensor:
        return x[self._indices(batch.outputs)]

    def sample(self, logits: Tensor, sampling: Sampling) -> Tensor:
        return torch.stack([_sample_row(row, sampling, i) for i, row in enumerate(logits)]).int()
