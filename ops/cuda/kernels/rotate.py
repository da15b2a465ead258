"""Head norms, RoPE and the cache write, in one pass over a layer's queries, keys and values."""

import triton.language as tl
from torch import Tensor

from radixserve.ops.cuda.kernels import INTERPRETED, jit, jit_counting, power_of_2
from radixserve.ops.specs import Heads, Norm

TOKENS = 64 if INTERPRETED else 2  # for each program


@jit
def _rotated(
    heads: tl.tensor,  # [heads, 1] pointers
    d: tl.tensor,  # [1, padded dim]
    rotary: tl.tensor,
    token: tl.tensor,
    gain: tl.tensor,
    EPS: tl.constexpr,
    DIM: tl.constexpr,
    PAIRS: tl.constexpr,
) -> tl.tensor:
    x = tl.load(heads + d, d < DIM, 0).to(tl.float32)
    if gain is not None:
        scale = tl.rsqrt(tl.sum(x * x, 1)[:, None] / DIM + EPS)
        x *= scale * tl.load(gain + d, d < DIM, 0)
    if rotary is not None:
        turning, partner = d < 2 * PAIRS, tl.where(d < PAIRS, d + PAIRS, d - PAIRS)
        y = tl.load(heads + partner, turning, 0).to(tl.float32)
        if gain is not None:
            y *= scale * tl.load(gain + partner, turning, 0)
        angle = rotary + token * 2 * PAIRS + d % PAIRS
        cos, sin = tl.load(angle, turning, 1), tl.load(angle + PAIRS, turning, 0)
        x = x * cos + y * tl.where(d < PAIRS, -sin, sin)
    return x


@jit_counting
def _rotate(
    qkv: tl.tensor,
    rotary: tl.tensor,
    query_gain: tl.tensor,
    key_gain: tl.tensor,
    positions: tl.tensor,
    written: tl.tensor,
    store: tl.tensor,
    queries: tl.tensor,
    count: tl.tensor,
    TOKENS: tl.constexpr,
    QUERY_EPS: tl.constexpr,
    KEY_EPS: tl.constexpr,
    GROWTH: tl.constexpr,
    GROWTH_PERIOD: tl.constexpr,
    WIDTH: tl.constexpr,
    KEYS: tl.constexpr,
    GROUP: tl.constexpr,
    PADDED_GROUP: tl.constexpr,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    PAIRS: tl.constexpr,
) -> None:
    """A program takes a few tokens' key head, its value head, and the query heads that read them."""
    first, key_head, d = tl.program_id(0) * TOKENS, tl.program_id(1), tl.arange(0, PADDED_DIM)[None, :]
    last = count - 1

    lane = tl.arange(0, TOKENS * PADDED_GROUP)[:, None]
    token, member = first + lane // PADDED_GROUP, lane % PADDED_GROUP
    stored = (token <= last) & (member < GROUP) & (d < DIM)
    token, head = tl.minimum(token, last).to(tl.int64), (key_head * GROUP + member % GROUP) * DIM
    q = _rotated(qkv + token * WIDTH + head, d, rotary, token, query_gain, QUERY_EPS, DIM, PAIRS)
    if GROWTH != 0:
        q *= 1 + GROWTH * tl.log(1.0 + (tl.load(positions + token) + 1) // GROWTH_PERIOD)
    tl.store(queries + token * GROUP * KEYS * DIM + head + d, q, stored)

    token = first + tl.arange(0, TOKENS)[:, None]
    slot = tl.load(written + token, token <= last, -1).to(tl.int64)
    token = tl.minimum(token, last).to(tl.int64)
    key = qkv + token * WIDTH + (GROUP * KEYS + key_head) * DIM
    entry, stored = store + (slot * 2 * KEYS + key_head) * DIM + d, (slot >= 0) & (d < DIM)
    tl.store(entry, _rotated(key, d, rotary, token, key_gain, KEY_EPS, DIM, PAIRS), stored)
    tl.store(entry + KEYS * DIM, tl.load(key + KEYS * DIM + d, d < DIM), stored)


def rotate_and_store(
    qkv: Tensor,
    rotary: Tensor | None,
    heads: Heads,
    store: Tensor,  # [slots, 2, keys, dim]
    positions: Tensor,
    written: Tensor,  # each token's slot, or -1 for padding
    query_norm: Norm | None,
    key_norm: Norm | None,
) -> Tensor:  # [tokens, queries, dim]
    queries, group = qkv.new_empty(len(qkv), heads.queries, heads.dim), heads.queries // heads.keys
    gains = [norm.weight if norm else None for norm in (query_norm, key_norm)]
    epsilons = [norm.eps if norm else 0.0 for norm in (query_norm, key_norm)]
    _rotate[-(-len(qkv) // TOKENS), heads.keys](
        qkv, rotary, *gains, positions, written, store, queries, len(qkv), TOKENS, *epsilons, heads.growth,
        heads.growth_period, qkv.stride(0), heads.keys, group, power_of_2(group), heads.dim,
        power_of_2(heads.dim), 0 if rotary is None else rotary.shape[1] // 2, num_warps=4,
    )  # fmt: skip
    return queries
