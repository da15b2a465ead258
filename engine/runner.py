"""What each rank has of a model: its shard of the weights, its pools, and the forward pass."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from rich.console import Console
from rich.progress import track
from torch import Tensor

from radixserve.engine.distributed.peers import Peers, Task
from radixserve.engine.options import EngineOptions
from radixserve.engine.pools import Pools, pool_sizes
from radixserve.errors import LoadError
from radixserve.models.decoder import Decoder
from radixserve.models.description import ModelConfig
from radixserve.models.files import fetch_weights
from radixserve.models.layers import Parts, Shard
from radixserve.models.weights import DummyWeights, Safetensors
from radixserve.ops import host
from radixserve.ops.base import Ops
from radixserve.ops.batch import Batch
from radixserve.ops.select import select_ops
from radixserve.pools import Window


@contextmanager
def memory_errors() -> Iterator[None]:
    """PyTorch's allocator, the driver and cuBLAS each have their own way to say it."""
    try:
        yield
    except RuntimeError as error:
        if "out of memory" not in str(error) and "ALLOC_FAILED" not in str(error):
            raise
        raise LoadError(
            "The device ran out of memory. Lower --mem-fraction-static, --chunked-prefill-size or "
            f"--max-running-requests, or pass --disable-cuda-graph. {str(error).splitlines()[0]}"
        ) from error


def _open_ops(o: EngineOptions, rank: int) -> Ops:
    """A machine's ranks have a GPU each, or share its threads."""
    threads = max((o.threads or host.usable_cores()) // o.local_ranks, 1)
    gpu = (rank % o.local_ranks, o.local_ranks) if o.tp_size > 1 else None
    ops = select_ops(
        o.device, o.dtype, o.kernels, threads, o.attention_backend, not o.disable_cuda_graph, gpu
    )
    if o.quantization == "int8" and not ops.multiplies_int8:
        raise LoadError(f"--quantization int8 needs the CPU's native kernels, not {ops.name}. Leave it out.")
    return ops


class Runner:
    """With `peers`, all ranks build theirs at the same time, and then make the same calls."""

    @memory_errors()
    def __init__(self, task: Task, config: ModelConfig, peers: Peers | None) -> None:
        options, rank = task.options, peers.rank if peers else 0
        self.ops = ops = _open_ops(options, rank)
        self._group = group = peers.join(task, ops, config) if peers else None
        shard = Shard(rank, options.tp_size, group.all_reduce, group.gather) if group else Shard()
        parts = Parts(ops, shard, int8=options.quantization == "int8")
        self._model = Decoder(parts, config)
        self.reach = self._model.reach
        windows = (layer.heads for layer in parts.attention if layer.heads.window)
        self.window = next((Window(heads.window, heads.chunked) for heads in windows), None)

        self.prefill_tokens = task.prefill_tokens or ops.prefill_tokens
        tokens = self.prefill_tokens + task.sequences
        sizes = pool_sizes(parts, options, tokens * self._model.activations, self.prefill_tokens)
        if peers:  # No rank loads before all have seen how much memory is free.
            sizes = peers.least(sizes)

        dummy = options.load_format == "dummy"
        self.files = [] if dummy else fetch_weights(task.model, task.folder)
        weights = DummyWeights(ops.device) if dummy else Safetensors(self.files)
        for layer in track(parts.loadable, "Loading weights", console=Console(stderr=True), disable=rank > 0):
            layer.load(weights)
        self.pools = Pools(parts, sizes)
        if peers:  # A download may take longer than a collective will wait.
            peers.exchange({})
        self._forward = ops.compile(self._model.forward, min(tokens, sizes["full"]), task.sequences)

    def forward(self, batch: Batch, sampled: Tensor | None = None) -> Tensor:  # [outputs, hidden]
        """Negative token ids need the last step's `sampled` tokens. A follower gives room for them."""
        if self._group:
            rows_of = self._model.embedding.rows_of
            batch = replace(batch, token_ids=rows_of(batch.token_ids))
            if sampled is not None:
                self._group.broadcast(sampled)
                sampled = rows_of(sampled)
        return self._forward(batch if sampled is None else self.ops.fill_in(batch, sampled))

    def logits(self, hidden: Tensor) -> Tensor:  # [rows, vocab], on rank 0
        return self._model.logits(hidden)
