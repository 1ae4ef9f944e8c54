"""Timing layers against their rivals on this machine."""
