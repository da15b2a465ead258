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
        rows = model.embedding.rows_of(TOKENS[positions])
        batch = Batch(rows, positions, 0 * positions, positions - positions[0], tables, states)
        logits.append(model.logits(forward(batch)))
    return torch.cat(logits)


def shards_logits(folder, size=2):
    """Each shard's, with threads for ranks."""
    barrier, parts = threading.Barrier(size, timeout=60), [None] * size

    def run(rank):
        def exchange(x):
            parts[rank] = x.clone()
            barrier.wait()
            everyone = list(parts)
            barrier.wait()
            return everyone

        def gather(x, widths):
            return torch.cat([part[:, :width] for part, width in zip(exchange(x), widths, strict=True)], 1)

        shard = Shard(rank, size, lambda x: x.copy_(sum(exchange(x))), gather)
        return our_logits(folder, select_ops("cpu", "float32", "auto", 1), shard)

    with ThreadPoolExecutor(size) as pool:
        return list(pool.map(run, range(size)))
