"""The search of "Evolving Normalization-Activation Layers", arXiv:2004.02967."""
