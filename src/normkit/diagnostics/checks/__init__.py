"""The rules that turn measurements into findings."""
