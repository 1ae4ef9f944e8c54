"""The public functions, with one file per method, named as in ``normkit.nn``."""
