"""Numbers that are not finite harm only their own sequence, in the native kernels and in the reference."""

import pytest
import torch

from radixserve.ops.formats import INT8
from radixserve.ops.specs import AttentionSpec
from radixserve.pools import Window
from tests.ops import nan_checks
from tests.ops.cpu.weights import random_weight

BAD = pytest.mark.parametrize("bad", [torch.nan, torch.inf])


@pytest.mark.parametrize("vocab", [3, 64, 1001])
def test_a_non_finite_row_gets_a_token_that_shows_it(ops, reference, vocab):
    for each in (ops, reference):
        nan_checks.check_sampling(each, vocab)


@BAD
@pytest.mark.parametrize(
    "spec",
    [
        AttentionSpec(8, 8, 32),
        AttentionSpec(7, 1, 20),
        AttentionSpec(4, 2, 32, window=Window(20)),
        AttentionSpec(2, 2, 8, Window(48, chunked_local=True)),
    ],
)
def test_attention_passes_nothing_to_neighbours_or_to_a_slots_next_user(ops, reference, spec, bad):
    for each in (ops, reference):
        nan_checks.check_attention(each, spec, bad)


@BAD
def test_a_delta_net_passes_nothing_to_neighbours_or_to_a_states_next_user(ops, reference, bad):
    for each in (ops, reference):
        nan_checks.check_delta_net(each, bad)


@BAD
@pytest.mark.parametrize("encoding", [None, "mxfp4", "fp8", "int8"])
def test_matmuls_and_experts_pass_nothing_to_other_rows(ops, reference, encoding, bad):
    def packer(each):
        def pack(*shape, gated=False):
            if encoding == "int8":
                return each.pack(INT8.from_floats(random_weight(None, *shape)), gated=gated)
            return each.pack(random_weight(encoding, *shape), gated=gated)

        return pack

    for each in (ops,) if encoding else (ops, reference):
        nan_checks.check_matmuls(each, packer(each), bad)
