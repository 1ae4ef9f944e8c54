"""The reference models, under any norm, placement and attention."""
