"""Which of a checkpoint's matrices are quantized, as its config.json tells. Imports no torch."""

import re
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from radixserve.errors import LoadError
from radixserve.models.files import text_name

if TYPE_CHECKING:
    from radixserve.ops.specs import Encoding

FP8_BLOCK = 128  # rows, and columns, that share a scale in a checkpoint


@dataclass(frozen=True)
class Quantization:
    method: "Encoding | None" = None
    exempt: re.Pattern[str] | None = None

    def encoding(self, *modules: str) -> "Encoding | None":
        """How one matrix that joins these modules is held."""
        if self.exempt and any(self.exempt.search(module) for module in modules):
            return None
        if self.method == "mxfp4" and not all(module.endswith(".experts") for module in modules):
            return None
        return self.method


def read_quantization(settings: dict[str, Any] | None) -> Quantization:
    if not settings:
        return Quantization()
    method, way_out = settings.get("quant_method"), "Use the model's 16-bit release."
    if method not in ("fp8", "mxfp4"):
        raise LoadError(f"Quantization by {method} is not supported, only fp8 and mxfp4. {way_out}")
    form = settings.get("fmt", "e4m3"), settings.get("weight_block_size")
    if method == "fp8" and form != ("e4m3", [FP8_BLOCK, FP8_BLOCK]):
        raise LoadError(
            f"Quantized fp8 weights must be e4m3 with a weight_block_size of [{FP8_BLOCK}, {FP8_BLOCK}], "
            f"not {form[0]} with {form[1]}. {way_out}"
        )
    # Each entry is a pattern for whole parts of a name: mlp.gate is the router, and not mlp.gate_proj.
    listed = settings.get("modules_to_not_convert") or settings.get("ignored_layers") or []
    choices = "|".join(map(text_name, listed))
    return Quantization(method, re.compile(rf"(^|\.)({choices})(\.|$)") if listed else None)
