"""What the layers share: base classes, padding masks, checkpointing and sharding."""
