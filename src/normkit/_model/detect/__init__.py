"""Finding a model's norms, each recognized by what it computes."""
