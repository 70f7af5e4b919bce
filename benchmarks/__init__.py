"""Benchmarks and long sweeps. `python -m benchmarks` runs the comparison with other routes."""
