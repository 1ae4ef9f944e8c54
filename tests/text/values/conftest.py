from pathlib import Path

import pytest


@pytest.fixture
def values(command):
    """Write a table, and run the command on it."""

    def run(table, options=""):
        Path("in.csv").write_text(table, "utf-8")
        return command(f"text values in.csv {options}")

    return run
