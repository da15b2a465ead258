"""Checks that NaN stays where it is, for any device's operations on float32 activations."""

import numpy as np
import torch

from radixserve.ops.batch import StateTable
from radixserve.ops.specs import DeltaHeads, DeltaWeights, Experts, Norm
from tests.ops.rigs import Layer, batch_of, ints, sampling

NOT_FINITE = (torch.nan, torch.inf, -torch.inf)


def check_sampling(ops, vocab):
    """Sound rows, then each kind of unsound one, at both ends of the vocabulary and in between."""
    places = [(bad, at) for bad in (torch.nan, torch.inf) for at in (0, vocab // 2, vocab - 1)]
    places += [(bad, slice(None)) for bad in NOT_FINITE]
    logits = torch.randn(2 + len(places), vocab, device=ops.device)
    logits[1, ::2] = -torch.inf
    for row, (bad, at) in enumerate(places, 2):
        logits[row, at] = bad
    for settings in ({"temperature": 0}, {}, {"top_k": 5, "top_p": 0.5, "min_p": 0.1}):
        tokens = ops.sample(logits, sampling(np.full(len(logits), 0.7), **settings))
        assert ((tokens >= 0) & (tokens < vocab)).all()
        logprobs = ops.logprobs(logits, tokens, 3)
        assert ((logprobs.top_ids >= 0) & (logprobs.top_ids < vocab)).all()
        for values in (logits.gather(1, tokens.long()[:, None])[:, 0], logprobs.chosen):
            assert values.isfinite().tolist() == [True, True] + [False] * len(places)
        scored = ops.logprobs(logits, torch.ones_like(tokens), 0).chosen
        assert scored.isfinite().tolist() == [True, True] + [False] * len(places)


def check_attention(ops, heads, bad):
    """The middle sequence is spoiled beside two that share its prefix, and then a new one takes its slots."""
    prefix, tails = [*range(70)], [[*range(first, first + 4)] for first in (80, 90, 100)]

    def run(spoil):
        layer = Layer(ops, heads, slots=128)
        layer.store.fill_(bad if spoil else 0)
        sound = layer.qkv.clone()
        layer.run([(prefix, 0)])
        if spoil:
            layer.qkv[tails[1]] = bad
        prompts = layer.run([(prefix + tail[:3], 70) for tail in tails])
        decoded = layer.run([(prefix + tail, 73) for tail in tails])
        assert decoded[1].isfinite().all() != spoil
        layer.qkv = sound
        return torch.cat([prompts[:3], prompts[6:], decoded[::2], layer.run([(tails[1][:3], 0)])])

    assert torch.equal(run(spoil=True), run(spoil=False))


def check_delta_net(ops, bad):
    heads = DeltaHeads(1, 2, 12, 10, 4)
    parts = torch.randn(4, heads.channels), -torch.rand(2), torch.randn(2), torch.rand(10)
    *parts, gain = (x.to(ops.device) for x in parts)
    weights = DeltaWeights(*parts, Norm(gain, 1e-6))
    inputs = [torch.randn(9, n).to(ops.device) for n in (heads.channels + 20, 4)]

    def run(spoil):
        store, results = ops.allocate_states(heads, 4).fill_(bad if spoil else 0), []
        # Prompts, decoding, and then fresh sequences in the same states.
        for start, count, spoiled in ((0, 3, spoil), (3, 1, spoil), (0, 1, False)):
            batch = batch_of([(range(start + count), start)] * 3)
            batch.states = StateTable(ints(range(3)), ints([-1] * (3 * count - 1) + [3]))
            qkvz, ba = (x[: 3 * count].clone() for x in inputs)
            if spoiled:
                qkvz[count : 2 * count] = ba[count : 2 * count] = bad
            out = ops.delta_net(qkvz, ba, heads, weights, store, batch)
            results += [out[:count].clone(), out[2 * count :].clone(), store[[0, 2, 3]]]
        return torch.cat([each.flatten().float() for each in (*results, out, store)])

    assert torch.equal(run(spoil=True), run(spoil=False))


def check_products(ops, pack, bad):
    """`pack` makes a weight of a shape. Rows are spoiled beside others, and then in the call before."""
    x, logits = (torch.randn(9, width).to(ops.device) for width in (40, 5))
    weight, norm = pack(14, 40, gated=True), Norm(torch.rand(40, device=ops.device), 1e-6)
    experts = Experts(5, 2, "softmax", pack(5, 68, 40, gated=True), pack(5, 40, 34))

    def run(x, logits):
        return torch.cat([ops.linear(x, weight, norm=norm), ops.experts(x, logits, experts, norm=norm)], 1)

    expected, spoiled = run(x, logits), [x.clone(), logits.clone()]
    for each in spoiled:
        each[::2] = bad
    got = run(*spoiled)
    assert not got[::2].isfinite().any()
    torch.testing.assert_close(got[1::2], expected[1::2], atol=0 if ops.exact else 1e-4, rtol=0)
    assert torch.equal(run(x, logits), expected)
    for row, column in enumerate(range(0, 36, 4)):
        x[row, column] = bad
    assert not ops.linear(x, pack(14, 40)).isfinite().any()
