"""A checkpoint's logits, from our model and from transformers'."""

import functools
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from transformers import AutoModelForCausalLM

from radixserve.engine.pools import Pools
from radixserve.models.config import load_config
from radixserve.models.decoder import Decoder
from radixserve.models.layers import Parts, Shard
from radixserve.models.weights import Safetensors
from radixserve.ops.batch import Batch, SlotTable, StateTable
from radixserve.ops.select import select_ops
from tests.checkpoints import VOCAB

TOKENS = np.random.default_rng(0).integers(VOCAB, size=150, dtype=np.int32)


def logits_of(model, tokens=TOKENS):
    with torch.no_grad():
        return model(torch.tensor([list(tokens)]).long()).logits[0]


@functools.cache
def their_logits(folder, tokens=tuple(TOKENS)):
    return logits_of(AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32), tokens)


def load(folder, parts, weights=None):
    model = Decoder(parts, load_config(folder))
    weights = weights or Safetensors(sorted(folder.glob("*.safetensors")))
    for layer in parts.loadable:
        layer.load(weights)
    return model


def our_logits(folder, ops, shard=None, weights=None, int8=False):
    """In chunks, the last ones of one token."""
    parts = Parts(ops, shard or Shard(), int8)
    model = load(folder, parts, weights)
    Pools(parts, {"full": len(TOKENS), "window": len(TOKENS), "recurrent": 1})
    forward, zero, logits = ops.compile(model.forward, 100, 1), np.zeros(1, np.int32), []
    table = SlotTable(np.arange(len(TOKENS), dtype=np.int32), zero, zero)
    tables = {layer.heads.pool: table for layer in parts.attention}
    for positions in np.split(table.slots, [100, 147, 148, 149]):
        states = StateTable(zero, np.full_like(positions, -1)) if parts.recurrent else None
        batch = Batch(TOKENS[positions], positions, 0 * positions, positions - positions[0], tables, states)
        logits.append(model.logits(forward(batch)))
    return torch.cat(logits)


def two_shards_logits(folder, kernels="auto"):
    barrier, partial = threading.Barrier(2, timeout=60), {}

    def run(rank):
        def all_reduce(x):
            partial[rank] = x.clone()
            barrier.wait()
            x += partial[1 - rank]
            barrier.wait()

        return our_logits(folder, select_ops("cpu", "float32", kernels, 1), Shard(rank, 2, all_reduce))

    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(run, range(2)))
