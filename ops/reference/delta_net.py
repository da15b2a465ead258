"""The gated delta rule, a token at a time."""

import torch
from torch import Tensor
from torch.nn import functional

from radixserve.ops.batch import Batch
from radixserve.ops.specs import DeltaHeads, DeltaWeights


def _unit(x: Tensor) -> Tensor:
    return x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt()


def _advance(state: Tensor, qkv: Tensor, ba: Tensor, h: DeltaHeads, w: DeltaWeights) -> Tensor:
    """Changes the state in place, and returns [values, value_dim]."""
    memory = state[: h.values * h.key_dim * h.value_dim].view(h.values, h.key_dim, h.value_dim)
    recent = state[memory.numel() :].view(h.taps - 1, h.channels)
    inputs = torch.cat([recent, qkv[None]])
    recent[:] = inputs[1:]
    mixed, width = functional.silu((inputs * w.convolution).sum(0)), h.keys * h.key_dim
    q, k = _unit(mixed[: 2 * width].view(2, h.keys, 1, -1)).repeat_interleave(h.values // h.keys, dim=1)
    v, (b, a) = mixed[2 * width :].view(h.values, 1, -1), ba.chunk(2)

    memory *= (w.rate * functional.softplus(a + w.bias)).exp()[:, None, None]
    memory += k.mT * (b.sigmoid()[:, None, None] * (v - k @ memory))
    result: Tensor = (q * h.key_dim**-0.5 @ memory)[:, 0]
    return result


def delta_net(
    qkvz: Tensor, ba: Tensor, h: DeltaHeads, w: DeltaWeights, store: Tensor, batch: Batch
) -> Tensor:
    assert batch.states
    results = []
    for token, own in enumerate(batch.states.own[batch.sequences].tolist()):
        if batch.positions[token] == 0:
            store[own] = 0
        results.append(_advance(store[own], qkvz[token, : h.channels], ba[token], h, w))
        if (saved := int(batch.states.saves[token])) >= 0:
            store[saved] = store[own]
    normed = functional.rms_norm(torch.stack(results), [h.value_dim], w.norm.weight, w.norm.eps)
    return normed.flatten(1) * functional.silu(qkvz[:, h.channels :])
