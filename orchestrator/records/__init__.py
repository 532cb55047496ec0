"""What the store remembers of sweeps and batches."""
