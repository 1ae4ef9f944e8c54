"""Set-up shared by the tests and the examples in docstrings."""

import doctest
import inspect
import os
import re
import sys
from types import ModuleType
from typing import Any

# Read as torch loads. Spinning threads would starve the other test process.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")

import pytest
import torch
from hypothesis import HealthCheck, settings

import normkit

os.environ["HF_HUB_OFFLINE"] = "1"  # the tests build their own models

# It has no examples, and importing it needs Triton. Its tests are in tests/gpu.
collect_ignore = ["src/normkit/kernels/triton"]

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=HealthCheck
)
settings.load_profile("seeded")

_from_module = doctest.DocTestFinder._from_module


def _is_defined_in(finder: doctest.DocTestFinder, module: ModuleType, value: Any) -> bool:
    """Doctest goes by ``__module__``, which for a public name is its package and not its file."""
    has_own_source = inspect.isclass(value) or inspect.isfunction(value)
    if has_own_source and hasattr(sys.modules.get(value.__module__), "_homes"):
        definition = rf"^(class|def) {re.escape(value.__name__)}\b"
        return bool(re.search(definition, inspect.getsource(module), re.MULTILINE))
    return _from_module(finder, module, value)


doctest.DocTestFinder._from_module = _is_defined_in


@pytest.fixture(autouse=True)
def _seeded(doctest_namespace: dict[str, object]) -> None:
    torch.manual_seed(0)
    doctest_namespace.update(torch=torch, normkit=normkit)
