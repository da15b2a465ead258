"""Benchmarks, run from the checkout as `python -m benchmark.NAME`. docs/benchmarks.md has the method."""
