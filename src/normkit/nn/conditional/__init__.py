"""Layers that take a condition beside their input."""
