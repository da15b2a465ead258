"""Reads checkpoints, and builds the models that they describe from the operations in ops/."""
