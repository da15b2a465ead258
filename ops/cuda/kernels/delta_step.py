"""The gated delta net for sequences with one token, in one kernel that reads and writes each state once.

A state is the *memory*, [num_v_heads, key_dim, value_dim], followed by the convolution's last inputs,
[conv_size - 1, channels].
"""

import triton.language as tl
from torch import Tensor

from radixserve.ops.cuda.kernels import jit, power_of_2
from radixserve.ops.specs import DeltaNetSpec, DeltaWeights

L2_EPS = tl.constexpr(1e-6)


@jit
def l2_normed(x: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    return x * tl.rsqrt(tl.sum(x * x, AXIS, keep_dims=True) + L2_EPS)


@jit
def log_decay(a: tl.tensor, rate: tl.tensor, bias: tl.tensor) -> tl.tensor:
    """rate * softplus(a + bias): the logarithm of the factor by which a token decays the memory."""
    a = a.to(tl.float32) + bias
    small = tl.exp(-tl.abs(a))
    # log(1 + small) would round most of `small` away, and the error of a slow decay adds up over thousands of
    # tokens. So small values take a series.
    softened = tl.where(small < 0.01, small * (1 - small * (0.5 - small / 3)), tl.log(1 + small))
    return rate * (tl.maximum(a, 0) + softened)


@jit
def gated_norm(
    y: tl.tensor, z: tl.tensor, norm_weight: tl.tensor, EPS: tl.constexpr, DIM: tl.constexpr
) -> tl.tensor:
    """RMSNorm(y) * silu(z)."""
    z = z.to(tl.float32)
    return y * tl.rsqrt(tl.sum(y * y, 1, keep_dims=True) / DIM + EPS) * norm_weight * z * tl.sigmoid(z)


@jit
def _convolved(
    row: tl.tensor,
    filters: tl.tensor,
    recent: tl.tensor,  # the last inputs in the sequence's own state, which this shifts by one token
    copy: tl.tensor,  # the same place in the state to save to
    channel: tl.tensor,
    inside: tl.tensor,
    resumed: tl.tensor,
    saved: tl.tensor,
    CHANNELS: tl.constexpr,
    CONV_SIZE: tl.constexpr,
) -> tl.tensor:
    """SiLU of the convolution for one token, on some channels. It also updates the states' last inputs."""
    inputs = ()  # type: tuple[tl.tensor, ...]
    for tap in tl.static_range(CONV_SIZE - 1):
        inputs += (tl.where(resumed, tl.load(recent + tap * CHANNELS + channel, inside, 0), 0),)
    inputs += (tl.load(row + channel, inside, 0).to(tl.float32),)
    mixed = tl.zeros(channel.shape, tl.float32)
    for tap in tl.static_range(CONV_SIZE):
        mixed += inputs[tap] * tl.load(filters + tap * CHANNELS + channel, inside, 0)
    tl.debug_barrier()  # Several threads read each input, and must be done before one overwrites it.
    for tap in tl.static_range(CONV_SIZE - 1):
        tl.store(recent + tap * CHANNELS + channel, inputs[tap + 1], inside)
        if saved:
            tl.store(copy + tap * CHANNELS + channel, inputs[tap + 1], inside)
    return mixed * tl.sigmoid(mixed)


@jit
def _step(
    qkvz: tl.tensor,
    ba: tl.tensor,
    filters: tl.tensor,
    rates: tl.tensor,
    biases: tl.tensor,
    norm_weight: tl.tensor,
    state_cache: tl.tensor,
    positions: tl.tensor,
    singles: tl.tensor,
    out: tl.tensor,
    EPS: tl.constexpr,
    STRIDE: tl.constexpr,
    BA_STRIDE: tl.constexpr,
    K_HEADS: tl.constexpr,
    V_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    CONV_SIZE: tl.constexpr,
    PADDED_KEY: tl.constexpr,
    PADDED_VALUE: tl.constexpr,
) -> None:
    """A program takes one key head with all its value heads, so no other program reads what it writes."""
    CHANNELS: tl.constexpr = 2 * K_HEADS * KEY_DIM + V_HEADS * VALUE_DIM
    MEMORY: tl.constexpr = V_HEADS * KEY_DIM * VALUE_DIM
    SIZE: tl.constexpr = MEMORY + (CONV_SIZE - 1) * CHANNELS
    single, key_head = singles + 3 * tl.program_id(0), tl.program_id(1)
    token, own, save = tl.load(single).to(tl.int64), tl.load(single + 1), tl.load(single + 2)
    i, j = tl.arange(0, PADDED_KEY)[:, None], tl.arange(0, PADDED_VALUE)[None, :]
    keyed, valued = i < KEY_DIM, j < VALUE_DIM
    first_head = key_head * (V_HEADS // K_HEADS)
    if own < 0:  # Padding gets zeros, so that its rows all go to the same few experts.
        for head in range(first_head, first_head + V_HEADS // K_HEADS):
            tl.store(out + (token * V_HEADS + head) * VALUE_DIM + j, 0.0, valued)
        return
    resumed, saved, row = tl.load(positions + token) > 0, save >= 0, qkvz + token * STRIDE
    state, copy = state_cache + own.to(tl.int64) * SIZE, state_cache + save.to(tl.int64) * SIZE
    places = (row, filters, state + MEMORY, copy + MEMORY)

    q = _convolved(*places, key_head * KEY_DIM + i, keyed, resumed, saved, CHANNELS, CONV_SIZE)
    k = _convolved(*places, (K_HEADS + key_head) * KEY_DIM + i, keyed, resumed, saved, CHANNELS, CONV_SIZE)
    q, k = l2_normed(q, 0) * KEY_DIM**-0.5, l2_normed(k, 0)
    for head in range(first_head, first_head + V_HEADS // K_HEADS):
        at, column = (head * KEY_DIM + i) * VALUE_DIM + j, head * VALUE_DIM + j
        memory = tl.load(state + at, keyed & valued, 0)
        b, a = tl.load(ba + token * BA_STRIDE + head), tl.load(ba + token * BA_STRIDE + V_HEADS + head)
        decay = tl.exp(log_decay(a, tl.load(rates + head), tl.load(biases + head)))
        z, norm_weights = tl.load(row + CHANNELS + column, valued, 0), tl.load(norm_weight + j, valued, 0)
        v = _convolved(*places, 2 * K_HEADS * KEY_DIM + column, valued, resumed, saved, CHANNELS, CONV_SIZE)
        memory = tl.where(resumed, memory * decay, 0)
        memory += k * (tl.sigmoid(b.to(tl.float32)) * (v - tl.sum(k * memory, 0, keep_dims=True)))
        tl.store(state + at, memory, keyed & valued)
        if saved:
            tl.store(copy + at, memory, keyed & valued)
        y = gated_norm(tl.sum(q * memory, 0, keep_dims=True), z, norm_weights, EPS, VALUE_DIM)
        tl.store(out + token * V_HEADS * VALUE_DIM + column, y, valued)


def advance_singles(
    qkvz: Tensor,
    ba: Tensor,
    spec: DeltaNetSpec,
    weights: DeltaWeights,
    state_cache: Tensor,
    positions: Tensor,
    singles: Tensor,
    out: Tensor,
) -> None:
    """Run the plan's singles, and write their rows of `out`. Ops.delta_net has the tensors' shapes."""
    # With 8 warps, a thread holds 64 numbers of a head of 128 by 128.
    _step[len(singles) // 3, spec.num_k_heads](
        qkvz, ba, weights.convolution.contiguous(), weights.rate, weights.bias, weights.norm.weight,
        state_cache, positions, singles, out, weights.norm.eps, qkvz.stride(0), ba.stride(0),
        spec.num_k_heads, spec.num_v_heads, spec.key_dim, spec.value_dim, spec.conv_size,
        power_of_2(spec.key_dim), power_of_2(spec.value_dim), num_warps=8,
    )  # fmt: skip
