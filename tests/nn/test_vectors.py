"""Outputs and gradients against numbers from the authors' code. Each file names its source."""

import json
from pathlib import Path

import pytest
import torch
from support import assert_near

import normkit

FILES = sorted((Path(__file__).parents[1] / "vectors").glob("*.json"))


def tensor_of(values, dtype):
    """Masks stay whole numbers or booleans."""
    return torch.tensor(values, dtype=dtype if torch.tensor(values).is_floating_point() else None)


@pytest.mark.slow
@pytest.mark.parametrize("path", FILES, ids=lambda path: path.stem)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-8), (torch.float32, 5e-6)])
def test_layer_matches_its_vectors(path, dtype, tolerance):
    vectors = json.loads(path.read_text())
    for case in vectors["cases"]:
        layer = normkit.create(vectors["method"], case["dim"], **case["args"], dtype=dtype)
        state = {key: torch.tensor(value, dtype=dtype) for key, value in case["state"].items()}
        assert not layer.load_state_dict(state, strict=False).unexpected_keys
        for step in case["steps"]:
            x = torch.tensor(step["input"], dtype=dtype, requires_grad=True)
            kwargs = {key: tensor_of(value, dtype) for key, value in step.get("kwargs", {}).items()}
            y = layer.train(step["train"])(x, **kwargs)
            assert_near(y, torch.tensor(step["output"], dtype=torch.float64), tolerance)
            if "grad_output" in step:
                y.backward(torch.tensor(step["grad_output"], dtype=dtype))
                assert_near(
                    x.grad, torch.tensor(step["grad_input"], dtype=torch.float64), tolerance
                )
