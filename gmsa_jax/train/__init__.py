"""Training: a trainer for arbitrary losses, the losses, the batches, the run loop and job planning."""
