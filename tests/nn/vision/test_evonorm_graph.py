"""Graphs as text, and as layers against timm's six EvoNorms."""

import json
from pathlib import Path
from random import Random

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import assert_near, randomized
from torch import nn

import normkit
from normkit import NormkitError
from normkit._variant import Variant
from normkit.lab.evonorm_search.record import SearchSettings
from normkit.lab.evonorm_search.search import random_graph
from normkit.nn.vision.evonorm_graph import B0, S0, SOURCES, Graph

PUBLISHED = {
    "b0": B0,
    "b1": "x / max(std_nhw(x), (x + exp(0)) * rms_hw(x))",
    "b2": "x / max(std_nhw(x), rms_hw(x) - x)",
    "s0": S0,
    "s1": "x * sigmoid(x) / std_g(x)",
    "s2": "x * sigmoid(x) / rms_g(x)",
}


@pytest.mark.parametrize("name", PUBLISHED)
def test_the_published_graphs_match_their_vectors(name):
    def tensor(values):
        return torch.tensor(values, dtype=torch.float64)

    path = Path(__file__).parents[2] / "vectors" / f"evonorm_{name}.json"
    for case in json.loads(path.read_text())["cases"]:
        layer = normkit.create("evonorm", case["dim"], graph=PUBLISHED[name], **case["args"])
        keys = {"v": "v1", "running_var": "running_0"}
        state = {keys.get(key, key): tensor(values) for key, values in case["state"].items()}
        layer.double().load_state_dict(state, strict=False)
        for step in case["steps"]:
            x = tensor(step["input"]).requires_grad_()
            y = layer.train(step["train"])(x)
            assert_near(y, tensor(step["output"]), 1e-8)
            if "grad_output" in step:
                y.backward(tensor(step["grad_output"]))
                assert_near(x.grad, tensor(step["grad_input"]), 1e-8)


def test_batch_norm_with_relu_is_a_graph():
    layer = normkit.create("evonorm", 3, graph="max(v1*(x-mean_nhw(x))/std_nhw(x)+v0;0)")
    reference = randomized(nn.BatchNorm1d(3))
    layer.v1, layer.v0 = reference.weight, reference.bias
    for training in (True, True, False):
        x = 2 * torch.randn(4, 3, 5) + 1
        assert_near(layer.train(training)(x), reference.train(training)(x).relu())


def test_log_and_sqrt_keep_the_sign_and_are_flat_at_zero():
    x = torch.tensor([[[-4.0, 0.0, 0.25]]], requires_grad=True)
    y = normkit.create("evonorm", 1, graph="log(x)+sqrt(x)")(x)
    log = torch.tensor(4.0).log()
    assert_near(y[0, 0], torch.stack([-log - 2, 0 * log, 0.5 - log]))
    assert torch.autograd.grad(y.sum(), x)[0].tolist() == [[[0.5, 0.0, 5.0]]]


def tree(graph):
    """The expression as nested tuples, made without the text."""
    values = list(SOURCES)
    for operation, inputs in graph.nodes:
        values.append((operation, *(values[i] for i in inputs)))
    return values[-1]


@settings(max_examples=40)
@given(st.integers(0, 10**6))
def test_any_graph_survives_being_written(seed):
    random = Random(seed)
    for _ in range(20):
        graph = random_graph(SearchSettings(), random)
        assert tree(Graph.parse(str(graph))) == tree(graph)
    if graph.uses("x"):
        options = Variant.parse(f"evonorm:graph={graph}:num_groups=2").options
        layer, x = normkit.create("evonorm", 4, **options), torch.randn(2, 4, 3)
        assert layer(x).shape == layer.eval()(x).shape == x.shape


@pytest.mark.parametrize("text", ["x-(v0-v1)", "x/(v0*v1)", "(x+v0)*-v1", "-(x*v0)--x", "x-v0*v1"])
def test_brackets_are_written_where_they_matter(text):
    assert str(Graph.parse(text)) == text


@pytest.mark.parametrize(
    ("graph", "message"),
    [
        ("x*sigmod(x)", "Did you mean 'sigmoid'"),
        ("2*x", "Unknown name in a graph '2'"),
        ("max(x)", "expected ';'"),
        ("tanh(x", r"expected '\)', but found the end"),
        ("x x", "expected an operator"),
        ("", "expected a value"),
        ("__import__('os')", "expected a value"),
        ("x", "from 1 to 32 operations"),
        ("x" + "*x" * 40, "from 1 to 32 operations"),
        pytest.param("(" * 5000, "nest", id="deep"),
        ("v0+v1", "does not use its input"),
        (None, "is a string"),
        ("x/std_g(x)", "12 channels do not split into 32 groups"),
    ],
)
def test_a_bad_graph_is_explained(graph, message):
    with pytest.raises(NormkitError, match=message):
        normkit.create("evonorm", 12, graph=graph)


def test_a_swapped_in_graph_is_saved_and_loaded(tmp_path):
    def build():
        return nn.Sequential(nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4), nn.ReLU(), nn.Conv2d(4, 2, 1))

    model, x = build(), torch.randn(2, 3, 4, 4)
    assert "1" in normkit.swap(model, "evonorm", x, graph=B0).changed
    randomized(model)(x)
    normkit.save(model, tmp_path / "model")
    loaded = normkit.load(tmp_path / "model", build())
    assert loaded[1].graph == B0
    assert torch.equal(loaded.eval()(x), model.eval()(x))
