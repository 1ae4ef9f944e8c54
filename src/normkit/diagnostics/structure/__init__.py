"""A model's residual streams, blocks and norm placements, read off its traced graph."""
