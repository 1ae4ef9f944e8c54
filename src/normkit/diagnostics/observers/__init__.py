"""What is measured while a batch runs."""
