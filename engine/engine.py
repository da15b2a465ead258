"""Loads a model, and runs steps on it."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch
from rich.console import Console
from rich.progress import track

from radixserve.engine.options import EngineOptions
from radixserve.engine.pools import Pools, pool_sizes
from radixserve.engine.sampler import Chosen, choose
from radixserve.engine.step import Step, StepResult
from radixserve.errors import LoadError
from radixserve.models.config import load_config
from radixserve.models.decoder import Decoder
from radixserve.models.files import fetch_weights
from radixserve.models.layers import Parts
from radixserve.models.weights import DummyWeights, Safetensors
from radixserve.ops.select import select_ops

log = logging.getLogger(__name__)


class Pending(NamedTuple):
    chosen: list[Chosen]
    orders: list[int]


class Engine:
    """Steps run in the order of `submit`, and one may be submitted before the last is collected."""

    def __init__(self, model: str, folder: Path, options: EngineOptions, max_step_tokens: int) -> None:
        self.config = load_config(folder)
        self.context = options.context_length or self.config.context
        if self.context > self.config.context:
            raise LoadError(
                f"--context-length is {self.context:,}, but the model's is {self.config.context:,}. Lower it."
            )
        self._ops = select_ops(options.device, options.dtype, options.kernels, options.threads)
        parts = Parts(self._ops)
        self._model = Decoder(parts, self.config)
        sizes = pool_sizes(parts, options)

        dummy = options.load_format == "dummy"
        weights = DummyWeights() if dummy else Safetensors(fetch_weights(model, folder))
        for layer in track(parts.loadable, "Loading weights", console=Console(stderr=True)):
            layer.load(weights)
        self.pools = Pools(parts, sizes)
        self._forward = self._ops.compile(self._model.forward, min(max_step_tokens, max(sizes.values())))
        self._last: list[Chosen] = []
        log.info("Running in %s on %s, with %s.", self._ops.dtype, self._ops.device, self._ops.name)

    def submit(self, step: Step) -> Pending:
        for order in step.orders:
            self.pools.carry_out(order)
        batch, chosen = step.batch, []
        if len(batch.token_ids):
            if (unknown := batch.token_ids < 0).any():
                sampled = torch.cat([run.tokens for run in self._last]).cpu().numpy()
                batch = replace(batch, token_ids=batch.token_ids.copy())
                batch.token_ids[unknown] = sampled[-1 - batch.token_ids[unknown]]
            hidden = self._forward(batch)
            chosen = choose(
                self._ops, self._model.logits, hidden, batch.positions[batch.outputs], step.choices
            )
        self._last = chosen
        return Pending(chosen, [order.id for order in step.orders])

    def collect(self, pending: Pending) -> StepResult:
        result = StepResult([], finished_orders=pending.orders)
        for run in pending.chosen:
            result.scores |= run.scores(len(result.tokens))
            result.tokens += run.tokens.tolist()
        return result
