"""Continual learning: norms that know which task a sample belongs to."""
