"""The few operations that models are written against, and their implementations."""
