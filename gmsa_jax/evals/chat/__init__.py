"""Checks, metrics and base classes of the benchmarks that need only replies, from a local or an API model."""
