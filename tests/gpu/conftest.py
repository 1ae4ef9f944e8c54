import warnings

import pytest
import torch
from support.gpu import DEVICE, INTERPRETED, NAMES, hurry_the_interpreter, round_as_a_gpu_does


@pytest.fixture
def device(monkeypatch):
    """Make every new tensor where Triton can read it."""
    if not INTERPRETED:
        with torch.device(DEVICE):
            yield
        return
    round_as_a_gpu_does(monkeypatch)
    hurry_the_interpreter(monkeypatch)
    warnings.filterwarnings("ignore", ".* encountered in", RuntimeWarning)  # NumPy's, on NaN
    yield


def pytest_collection_modifyitems(items):
    """Of the borrowed cases, keep those that a Triton kernel serves."""

    def served(item):
        chosen = item.callspec.params if hasattr(item, "callspec") else {}
        name = chosen["path"].stem if "path" in chosen else chosen.get("name", NAMES[0])
        formula = chosen.get("dtype") == torch.float64 or chosen.get("backend") == "reference"
        return name in NAMES and not formula

    items[:] = [item for item in items if item.path.name != "test_cpu_cases.py" or served(item)]
