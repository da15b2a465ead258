"""The layout of quantized weights on the GPU, and their decoding, which needs no FP8 hardware.

MXFP4 data is [pieces, rows, 32], so that what a matmul reads at once is contiguous. A piece has one group of
32 weights in its bytes' low halves, and the next group in their high halves. FP8 data stays [rows, inputs].

Scales are [spans, rows], with one 32-bit word for each SPAN inputs, because Triton would not prefetch
anything smaller.
"""

import triton.language as tl

from radixserve.ops.cuda.kernels import jit

PIECE_BYTES, SPAN = tl.constexpr(32), tl.constexpr(128)
# A weight is decoded by shifting its bits into a float32. That gives 2 ** -126 (E2M1) or 2 ** -120 (E4M3)
# times its value, subnormals included. A scale that made up for all of that could overflow, so decoded
# weights stay SHORTFALL times too small, and the matmul multiplies its sums by SHORTFALL.
SHORTFALL_BITS = tl.constexpr(32)
SHORTFALL = tl.constexpr(2.0**SHORTFALL_BITS.value)
FP8_FACTOR = tl.constexpr(2.0**120 / SHORTFALL.value)
E2M1_BITS, E4M3_BITS = tl.constexpr(0x81C00000 - 2**32), tl.constexpr(0x87F00000 - 2**32)  # as int32


@jit
def decode_fp8(data: tl.tensor, scale: tl.tensor) -> tl.tensor:
    """Scaled float32 weights. The data is int8, so that widening it carries the sign to the top bit."""
    return ((data.to(tl.int32) << 20) & E4M3_BITS).to(tl.float32, bitcast=True) * (scale * FP8_FACTOR)


@jit
def decode_mxfp4(data: tl.tensor, scales: tl.tensor, GROUP: tl.constexpr) -> tl.tensor:
    """Scaled float32 weights for one of a span's four groups.

    GROUP must be known at compile time, or the decoding would not stay in registers.
    """
    bits = (data.to(tl.int32) << (28 - GROUP % 2 * 4)) >> 6
    exponent = ((scales >> (GROUP * 8)) & 255) + (126 - SHORTFALL_BITS)
    scale = (tl.minimum(exponent, 255) << 23).to(tl.float32, bitcast=True)
    return (bits & E2M1_BITS).to(tl.float32, bitcast=True) * scale
