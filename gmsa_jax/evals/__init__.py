"""Benchmark task definitions, and the config of `gmsa eval`."""
