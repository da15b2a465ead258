"""The gated delta net for sequences with one token, in one kernel that reads and writes each state once.

A state is [values, key_dim, value_dim] of memory, then the convolution's inputs as [taps - 1, channels].
"""

import triton.language as tl
from torch import Tensor

from radixserve.ops.cuda.kernels import jit, power_of_2
from radixserve.ops.cuda.kernels.activation import sigmoid
from radixserve.ops.specs import DeltaHeads, DeltaWeights

UNIT_EPS = tl.constexpr(1e-6)


@jit
def unit(x: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    return x * tl.rsqrt(tl.sum(x * x, AXIS, keep_dims=True) + UNIT_EPS)


@jit
def log_decay(a: tl.tensor, rate: tl.tensor, bias: tl.tensor) -> tl.tensor:
    a = a.to(tl.float32) + bias
    small = tl.exp(-tl.abs(a))
    # 1 + small would round most of it away, and slow decays add up over thousands of tokens.
    softened = tl.where(small < 0.01, small * (1 - small * (0.5 - small / 3)), tl.log(1 + small))
    return rate * (tl.maximum(a, 0) + softened)


@jit
def gated_norm(
    y: tl.tensor, z: tl.tensor, gain: tl.tensor, EPS: tl.constexpr, DIM: tl.constexpr
) -> tl.tensor:
    z = z.to(tl.float32)
    return y * tl.rsqrt(tl.sum(y * y, 1, keep_dims=True) / DIM + EPS) * gain * z * sigmoid(z)


@jit
def _convolved(
    row: tl.tensor,
    filters: tl.tensor,
    recent: tl.tensor,  # the inputs in the sequence's own state, which move up by one
    copy: tl.tensor,  # and those in the saved one
    channel: tl.tensor,
    inside: tl.tensor,
    resumed: tl.tensor,
    saved: tl.tensor,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
) -> tl.tensor:
    inputs = ()  # type: tuple[tl.tensor, ...]
    for tap in tl.static_range(TAPS - 1):
        inputs += (tl.where(resumed, tl.load(recent + tap * CHANNELS + channel, inside, 0), 0),)
    inputs += (tl.load(row + channel, inside, 0).to(tl.float32),)
    mixed = tl.zeros(channel.shape, tl.float32)
    for tap in tl.static_range(TAPS):
        mixed += inputs[tap] * tl.load(filters + tap * CHANNELS + channel, inside, 0)
    tl.debug_barrier()  # Several threads read each input, and one overwrites it.
    for tap in tl.static_range(TAPS - 1):
        tl.store(recent + tap * CHANNELS + channel, inputs[tap + 1], inside)
        if saved:
            tl.store(copy + tap * CHANNELS + channel, inputs[tap + 1], inside)
    return mixed * sigmoid(mixed)


@jit
def _step(
    qkvz: tl.tensor,
    ba: tl.tensor,
    filters: tl.tensor,
    rates: tl.tensor,
    biases: tl.tensor,
    gain: tl.tensor,
    store: tl.tensor,
    positions: tl.tensor,
    singles: tl.tensor,
    out: tl.tensor,
    EPS: tl.constexpr,
    STRIDE: tl.constexpr,
    BA_STRIDE: tl.constexpr,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    TAPS: tl.constexpr,
    PADDED_KEY: tl.constexpr,
    PADDED_VALUE: tl.constexpr,
) -> None:
    """A program takes a key head with all its value heads, so that no other reads what it writes."""
    CHANNELS: tl.constexpr = 2 * KEYS * KEY_DIM + VALUES * VALUE_DIM
    MEMORY: tl.constexpr = VALUES * KEY_DIM * VALUE_DIM
    SIZE: tl.constexpr = MEMORY + (TAPS - 1) * CHANNELS
    single, key_head = singles + 3 * tl.program_id(0), tl.program_id(1)
    token, own, save = tl.load(single).to(tl.int64), tl.load(single + 1), tl.load(single + 2)
    i, j = tl.arange(0, PADDED_KEY)[:, None], tl.arange(0, PADDED_VALUE)[None, :]
    keyed, valued = i < KEY_DIM, j < VALUE_DIM
    heads = key_head * (VALUES // KEYS)
    if own < 0:  # Padding gets zeros, so that its rows all go to the same few experts.
        for head in range(heads, heads + VALUES // KEYS):
            tl.store(out + (token * VALUES + head) * VALUE_DIM + j, 0.0, valued)
        return
    resumed, saved, row = tl.load(positions + token) > 0, save >= 0, qkvz + token * STRIDE
    state, copy = store + own.to(tl.int64) * SIZE, store + save.to(tl.int64) * SIZE
    places = (row, filters, state + MEMORY, copy + MEMORY)

    q = _convolved(*places, key_head * KEY_DIM + i, keyed, resumed, saved, CHANNELS, TAPS)
    k = _convolved(*places, (KEYS + key_head) * KEY_DIM + i, keyed, resumed, saved, CHANNELS, TAPS)
    q, k = unit(q, 0) * KEY_DIM**-0.5, unit(k, 0)
    for head in range(heads, heads + VALUES // KEYS):
        at, column = (head * KEY_DIM + i) * VALUE_DIM + j, head * VALUE_DIM + j
        memory = tl.load(state + at, keyed & valued, 0)
        b, a = tl.load(ba + token * BA_STRIDE + head), tl.load(ba + token * BA_STRIDE + VALUES + head)
        decay = tl.exp(log_decay(a, tl.load(rates + head), tl.load(biases + head)))
        z, gains = tl.load(row + CHANNELS + column, valued, 0), tl.load(gain + j, valued, 0)
        v = _convolved(*places, 2 * KEYS * KEY_DIM + column, valued, resumed, saved, CHANNELS, TAPS)
        memory = tl.where(resumed, memory * decay, 0)
        memory += k * (sigmoid(b.to(tl.float32)) * (v - tl.sum(k * memory, 0, keep_dims=True)))
        tl.store(state + at, memory, keyed & valued)
        if saved:
            tl.store(copy + at, memory, keyed & valued)
        y = gated_norm(tl.sum(q * memory, 0, keep_dims=True), z, gains, EPS, VALUE_DIM)
        tl.store(out + token * VALUES * VALUE_DIM + column, y, valued)


def advance_singles(
    qkvz: Tensor,
    ba: Tensor,
    h: DeltaHeads,
    w: DeltaWeights,
    store: Tensor,
    positions: Tensor,
    singles: Tensor,
    out: Tensor,
) -> None:
    # With 8 warps, a thread holds 64 numbers of a head of 128 by 128.
    _step[len(singles) // 3, h.keys](
        qkvz, ba, w.convolution.contiguous(), w.rate, w.bias, w.norm.weight, store, positions, singles, out,
        w.norm.eps, qkvz.stride(0), ba.stride(0), h.keys, h.values, h.key_dim, h.value_dim, h.taps,
        power_of_2(h.key_dim), power_of_2(h.value_dim), num_warps=8,
    )  # fmt: skip
