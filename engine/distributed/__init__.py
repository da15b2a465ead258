"""Tensor parallelism. Rank 0 leads, in the scheduler's process, and the others follow its steps."""
