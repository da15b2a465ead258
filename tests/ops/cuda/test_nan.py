"""Numbers that are not finite harm only their own sequence."""

import torch

from radixserve.ops.specs import Heads
from tests.ops import spoiling
from tests.ops.cuda.rigs import both, random_weight


def test_an_unsound_row_gets_a_token_that_shows_it():
    spoiling.check_sampling(both(torch.float32)[0], 100)


def test_attention_passes_nothing_to_neighbours_or_to_a_slots_next_user():
    spoiling.check_attention(both(torch.float32)[0], Heads(2, 1, 20), torch.nan)


def test_a_delta_net_passes_nothing_to_neighbours_or_to_a_states_next_user():
    spoiling.check_delta_net(both(torch.float32)[0], torch.nan)


def test_products_and_experts_pass_nothing_to_other_rows():
    ops, _ = both(torch.float32)
    spoiling.check_products(
        ops, lambda *shape, gated=False: ops.pack(random_weight(None, *shape), gated=gated), torch.nan
    )
