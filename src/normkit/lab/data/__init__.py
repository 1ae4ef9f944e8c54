"""Text and images as splits and batches."""
