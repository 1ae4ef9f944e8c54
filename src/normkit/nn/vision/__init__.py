"""Layers over feature maps, ``(batch, channels, ...)``."""
