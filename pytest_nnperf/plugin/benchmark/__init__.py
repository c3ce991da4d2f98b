"""Gating suites that were written for pytest-benchmark or pytest-codspeed. Only `benchmarks` imports it."""
