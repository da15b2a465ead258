"""Which of a checkpoint's matrices are quantized, according to its config.json. Imports no torch."""

import re
from dataclasses import dataclass
from typing import Any

from radixserve.errors import LoadError
from radixserve.models.files import text_name

# The supported values of quant_method, and whether each applies to experts alone. ops/formats.py has a weight
# format of the same name for each.
EXPERTS_ONLY = {"fp8": False, "mxfp4": True}


@dataclass(frozen=True)
class Quantization:
    method: str | None = None
    exempt: re.Pattern[str] | None = None  # matches the modules that are left unquantized

    def method_for(self, *modules: str, experts: bool = False) -> str | None:
        """The method of one matrix that joins these modules, or None if any of them is unquantized."""
        if not self.method or (EXPERTS_ONLY[self.method] and not experts):
            return None
        return None if self.exempt and any(map(self.exempt.search, modules)) else self.method


def read_quantization(settings: dict[str, Any] | None) -> Quantization:
    """Check config.json's quantization_config, and refuse what the kernels cannot multiply."""
    if not settings:
        return Quantization()
    method, way_out = settings.get("quant_method"), "Use the model's 16-bit release."
    if method not in list(EXPERTS_ONLY):
        raise LoadError(
            f"Quantization by {method} is not supported, only {' and '.join(EXPERTS_ONLY)}. {way_out}"
        )
    form = settings.get("fmt", "e4m3"), settings.get("weight_block_size")
    if method == "fp8" and form != ("e4m3", [128, 128]):
        raise LoadError(
            "Quantized fp8 weights must be e4m3 with a weight_block_size of [128, 128], "
            f"not {form[0]} with {form[1]}. {way_out}"
        )
    # An entry matches only whole parts of a name: mlp.gate is the router, and not mlp.gate_proj.
    listed = settings.get("modules_to_not_convert") or settings.get("ignored_layers") or []
    choices = "|".join(map(text_name, listed))
    return Quantization(method, re.compile(rf"(^|\.)({choices})(\.|$)") if listed else None)
