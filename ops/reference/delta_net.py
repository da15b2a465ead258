"""The gated delta net, one token at a time."""

import torch
from torch import Tensor
from torch.nn import functional

from radixserve.ops.specs import DeltaNetSpec, DeltaWeights


def _l2_normed(x: Tensor) -> Tensor:
    return x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt()


def advance(state: Tensor, qkv: Tensor, ba: Tensor, spec: DeltaNetSpec, weights: DeltaWeights) -> Tensor:
    """Update a state in place by one token, and return its result as [num_v_heads, value_dim]."""
    memory = state[: spec.num_v_heads * spec.key_dim * spec.value_dim].view(
        spec.num_v_heads, spec.key_dim, spec.value_dim
    )
    recent = state[memory.numel() :].view(spec.conv_size - 1, spec.channels)
    inputs = torch.cat([recent, qkv[None]])
    recent[:] = inputs[1:]
    mixed, width = functional.silu((inputs * weights.convolution).sum(0)), spec.num_k_heads * spec.key_dim
    q, k = _l2_normed(mixed[: 2 * width].view(2, spec.num_k_heads, 1, -1)).repeat_interleave(
        spec.num_v_heads // spec.num_k_heads, dim=1
    )
    v, (b, a) = mixed[2 * width :].view(spec.num_v_heads, 1, -1), ba.chunk(2)

    memory *= (weights.rate * functional.softplus(a + weights.bias)).exp()[:, None, None]
    memory += k.mT * (b.sigmoid()[:, None, None] * (v - k @ memory))
    result: Tensor = (q * spec.key_dim**-0.5 @ memory)[:, 0]
    return result
