"""Benchmark suites. Each module has `run(device) -> Iterator[Row]`; `scripts/benchmark.py` runs them."""
