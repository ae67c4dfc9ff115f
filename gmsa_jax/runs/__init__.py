"""Run directories, records, checkpoints, exports and statistics."""
