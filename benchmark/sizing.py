"""What each rank holds of a model, from its config alone: `python -m benchmark.sizing CONFIG.json ...`."""

import argparse
import shutil
import tempfile
from pathlib import Path

import torch

from radixserve.models.config import load_config
from radixserve.models.decoder import Decoder
from radixserve.models.description import ModelConfig
from radixserve.models.layers.context import BuildContext, Indivisible, Shard
from radixserve.ops.reference import ReferenceOps

SIZES = [1, 2, 4, 8, 16]
OPS = ReferenceOps(torch.device("cpu"), torch.bfloat16)  # Its weights and slots are as large as CUDA's.


def share(config: ModelConfig, size: int) -> tuple[int, int, int] | None:
    """The most that a rank holds, in bytes: weights, a token in all its layers, and a state."""
    ranks = [BuildContext(OPS, config, Shard(rank, size)) for rank in range(size)]
    try:
        for ctx in ranks:
            Decoder(ctx)
    except Indivisible:
        return None
    return (
        max(sum(layer.size for layer in ctx.loadable) for ctx in ranks),
        sum(OPS.slot_bytes(layer.spec) for layer in ranks[0].attention),
        sum(4 * layer.spec.state_size for layer in ranks[0].recurrent),
    )


def cell(config: ModelConfig, size: int) -> str:
    if not (held := share(config, size)):
        return "refused"
    weights, token, state = held
    return f"{weights / 1e9:.1f} GB, {token / 1e3:.0f} kB" + (f", {state / 1e6:.1f} MB" if state else "")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("configs", nargs="+", type=Path)
    files = parser.parse_args().configs
    print("| model |", " | ".join(f"`--tp-size {size}`" for size in SIZES), "|")
    print("|-" * (1 + len(SIZES)) + "|")
    for file in files:
        with tempfile.TemporaryDirectory() as folder:
            shutil.copy(file, Path(folder) / "config.json")
            config = load_config(Path(folder))
        print(f"| {file.stem} |", " | ".join(cell(config, size) for size in SIZES), "|")


if __name__ == "__main__":
    main()
