"""RoPE's frequencies."""

import math
from typing import Any

import torch
from torch import Tensor

from radixserve.errors import LoadError


def rope_frequencies(rope: dict[str, Any], head_dim: int) -> Tensor:
    """Radians a position, for each pair of dimensions."""
    frequencies: Tensor = 1 / rope["rope_theta"] ** (torch.arange(0, head_dim, 2).float() / head_dim)
    match rope.get("rope_type", "default"):
        case "default":
            return frequencies
        case "linear":
            return frequencies / float(rope["factor"])
        case "llama3":
            # Long waves are slowed by the factor, short ones stay, and those between are blended.
            turns = rope["original_max_position_embeddings"] * frequencies / (2 * math.pi)
            low, high = rope["low_freq_factor"], rope["high_freq_factor"]
            kept: Tensor = ((turns - low) / max(high - low, 1e-9)).clamp(0, 1)
            return kept * frequencies + (1 - kept) * frequencies / float(rope["factor"])
        case other:
            raise LoadError(f"RoPE scaling of type {other} is not supported, only linear and llama3.")
