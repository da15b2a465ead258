"""Owns the device: weights, pools, the forward pass and sampling."""
