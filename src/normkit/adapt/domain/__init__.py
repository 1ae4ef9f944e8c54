"""Adapting BatchNorm's statistics to a new domain."""
