"""What the GPUs hold, and for whom."""
