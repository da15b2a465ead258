"""Reads the default sampling settings that a model's makers recommend."""

from pathlib import Path
from typing import Any

from radixserve.errors import load_errors
from radixserve.models.files import read_json
from radixserve.server.text.params import SamplingParams

# These keys of generation_config.json mean the same in transformers as in SamplingParams.
FIELDS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")


def sampling_defaults(folder: Path) -> dict[str, Any]:
    """Return the fields of SamplingParams that the folder's generation_config.json sets."""
    config = read_json(file := folder / "generation_config.json")
    defaults = {name: config[name] for name in FIELDS if config.get(name) is not None}
    with load_errors(f"{file} is invalid"):
        SamplingParams(**defaults)
    return defaults
