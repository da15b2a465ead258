"""The layout of quantized weights on the GPU, and their decoding, which needs no FP8 hardware.

mxfp4 data is [pieces, rows, 32], so that what a product reads at once is contiguous. A piece has one group
in its bytes' low halves, and the next in the high ones. fp8 data stays [rows, inputs].
Scales are [spans, rows], a 32-bit word for SPAN inputs. Triton would not prefetch anything smaller.
"""

import torch
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from radixserve.ops.cuda.kernels import jit
from radixserve.ops.specs import Quantized

PIECE_BYTES, SPAN = tl.constexpr(32), tl.constexpr(128)
# Moved to their places in a float32, a number's bits mean 2 ** -126 or 2 ** -120 of it, subnormals included.
# A scale could overflow if it made up for all that, so decoded weights stay this much too small.
SHORTFALL_BITS = tl.constexpr(32)
SHORTFALL = tl.constexpr(2.0**SHORTFALL_BITS.value)
FP8_FACTOR = tl.constexpr(2.0**120 / SHORTFALL.value)
E2M1_BITS, E4M3_BITS = tl.constexpr(0x81C00000 - 2**32), tl.constexpr(0x87F00000 - 2**32)  # as int32


def _cut(x: Tensor, width: int) -> Tensor:
    """[..., rows, columns] as [..., rows, pieces, width], filled up with zeros."""
    return functional.pad(x, (0, -x.shape[-1] % width)).reshape(*x.shape[:-1], -1, width)


def rearrange(weight: Quantized, device: torch.device) -> tuple[Tensor, Tensor]:
    data, scales = weight.data.to(device), weight.scales.to(device)
    if weight.encoding == "mxfp4":
        first, second = _cut(data, PIECE_BYTES.value).chunk(2, dim=-1)
        data = torch.stack([first & 15 | second << 4, first >> 4 | second & 240], dim=-1).flatten(-2)
        data, scales = data.transpose(-2, -3), _cut(scales, 4).contiguous().view(torch.int32)[..., 0]
    return data.view(torch.int8).contiguous(), scales.mT.contiguous()


@jit
def decode_fp8(data: tl.tensor, scale: tl.tensor) -> tl.tensor:
    """The data is signed, so that widening it carries the sign to the top."""
    return ((data.to(tl.int32) << 20) & E4M3_BITS).to(tl.float32, bitcast=True) * (scale * FP8_FACTOR)


@jit
def decode_mxfp4(data: tl.tensor, scales: tl.tensor, GROUP: tl.constexpr) -> tl.tensor:
    """One of a span's four groups. Were that known only at run time, decoding would leave the registers."""
    bits = (data.to(tl.int32) << (28 - GROUP % 2 * 4)) >> 6
    exponent = ((scales >> (GROUP * 8)) & 255) + (126 - SHORTFALL_BITS)
    scale = (tl.minimum(exponent, 255) << 23).to(tl.float32, bitcast=True)
    return (bits & E2M1_BITS).to(tl.float32, bitcast=True) * scale
