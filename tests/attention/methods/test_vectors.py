"""Outputs against numbers from the authors' code. Each file names its source."""

import json
from pathlib import Path

import pytest
import torch
from support import assert_near

import normkit

FILES = sorted((Path(__file__).parents[2] / "vectors" / "attention").glob("*.json"))


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.stem)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-8), (torch.float32, 5e-6)])
def test_function_matches_its_vectors(path, dtype, tolerance):
    vectors = json.loads(path.read_text())
    function = getattr(normkit.attention, vectors["method"].removeprefix("attention."))
    for case in vectors["cases"]:
        inputs = {name: torch.tensor(value, dtype=dtype) for name, value in case["inputs"].items()}
        expected = torch.tensor(case["output"], dtype=torch.float64)
        assert_near(function(**inputs, **case["args"]), expected, tolerance)
