"""Checkpoints, and the models that they describe, written once against ops/."""
