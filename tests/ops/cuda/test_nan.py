"""Numbers that are not finite harm only their own sequence."""

import torch

from radixserve.ops.specs import AttentionSpec
from tests.ops import nan_checks
from tests.ops.cuda.rigs import both, random_weight


def test_a_non_finite_row_gets_a_token_that_shows_it():
    nan_checks.check_sampling(both(torch.float32)[0], 100)


def test_attention_passes_nothing_to_neighbours_or_to_a_slots_next_user():
    nan_checks.check_attention(both(torch.float32)[0], AttentionSpec(2, 1, 20), torch.nan)


def test_a_delta_net_passes_nothing_to_neighbours_or_to_a_states_next_user():
    nan_checks.check_delta_net(both(torch.float32)[0], torch.nan)


def test_matmuls_and_experts_pass_nothing_to_other_rows():
    ops, _ = both(torch.float32)
    nan_checks.check_matmuls(
        ops, lambda *shape, gated=False: ops.pack(random_weight(None, *shape), gated=gated), torch.nan
    )
