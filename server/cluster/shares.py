"""What each replica gets of a cluster, and of its machine."""

import dataclasses
import math
from pathlib import Path

from radixserve.ops import host
from radixserve.server.options import ServerOptions

Resources = dict[str, float]  # of one node, as Ray counts them

# Of a machine's memory, for the weights and pools of all its replicas on the CPU.
MEMORY_FRACTION = 0.5


def portable(model: str, options: ServerOptions) -> tuple[str, ServerOptions]:
    """For a process that works in another folder."""

    def absolute(name: str | None) -> str | None:
        return name and str(Path(name).expanduser().absolute())

    return (Path(model).is_dir() and absolute(model)) or model, dataclasses.replace(
        options,
        served_model_name=options.served_model_name or model,
        chat_template=absolute(options.chat_template),
        cache_dir=absolute(options.cache_dir),
    )


def device_of(options: ServerOptions, nodes: list[Resources]) -> str:
    if options.device != "auto":
        return options.device
    has_gpus = any(node.get("GPU") for node in nodes)
    return "cuda" if has_gpus and options.kernels in ("auto", "reference") else "cpu"


def demands(options: ServerOptions, nodes: list[Resources]) -> Resources:
    """What a replica asks Ray for. It asks for few cores, so that a lost node's replicas fit elsewhere."""
    cores = sum(node.get("CPU", 0) for node in nodes)
    # A power of two, so that fractions fill a node exactly.
    share = 2.0 ** math.floor(math.log2(min(max(cores, 1) / options.dp_size, 1)))
    return {"num_cpus": share, "num_gpus": options.tp_size * (options.device == "cuda")}


def shared(options: ServerOptions, nodes: list[Resources], memory: float) -> ServerOptions:
    """A replica's part of this machine, which had so much `memory` free when it joined the cluster.

    Going by what is free now would give a replica less each time that it starts beside the others.
    """
    hosts = [node for node in nodes if node.get("GPU" if options.device == "cuda" else "CPU")]
    neighbours = math.ceil(options.dp_size / max(len(hosts), 1))  # Serve spreads them evenly.
    if neighbours == 1 or options.device == "cuda":
        return options
    budget = (options.mem_fraction_static or MEMORY_FRACTION) * memory / neighbours
    return dataclasses.replace(
        options,
        threads=options.threads or max(host.usable_cores() // neighbours, 1),
        mem_fraction_static=min(budget / host.free_memory(), 1.0),
    )
