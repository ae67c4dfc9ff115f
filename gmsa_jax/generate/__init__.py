"""Generation with continuous batching: Engine -> Scheduler -> CacheManager -> ModelRunner."""
