"""Statistics of activations over any number of batches, without their padding."""
