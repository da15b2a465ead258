"""Numbers that are not finite harm only their own sequence, in the native kernels and in the reference."""

import pytest
import torch

from radixserve.ops.specs import Heads
from tests.ops import spoiling
from tests.ops.cpu.weights import random_weight

BAD = pytest.mark.parametrize("bad", [torch.nan, torch.inf])


@pytest.mark.parametrize("vocab", [3, 64, 1001])
def test_an_unsound_row_gets_a_token_that_shows_it(ops, reference, vocab):
    for each in (ops, reference):
        spoiling.check_sampling(each, vocab)


@BAD
@pytest.mark.parametrize(
    "heads", [Heads(8, 8, 32), Heads(7, 1, 20), Heads(4, 2, 32, window=20), Heads(2, 2, 8, "full", 48, True)]
)
def test_attention_passes_nothing_to_neighbours_or_to_a_slots_next_user(ops, reference, heads, bad):
    for each in (ops, reference):
        spoiling.check_attention(each, heads, bad)


@BAD
def test_a_delta_net_passes_nothing_to_neighbours_or_to_a_states_next_user(ops, reference, bad):
    for each in (ops, reference):
        spoiling.check_delta_net(each, bad)


@BAD
@pytest.mark.parametrize("encoding", [None, "mxfp4", "fp8", "int8"])
def test_products_and_experts_pass_nothing_to_other_rows(ops, reference, encoding, bad):
    def packer(each):
        def pack(*shape, gated=False):
            if encoding == "int8":
                return each.pack_int8(random_weight(None, *shape), gated=gated)
            return each.pack(random_weight(encoding, *shape), gated=gated)

        return pack

    for each in (ops,) if encoding else (ops, reference):
        spoiling.check_products(each, packer(each), bad)
