"""Heads, PolyNorm and the hypernetwork, against the properties that their papers claim."""

import pytest
import torch
from support import assert_near, randomized
from torch import nn
from torch.nn import functional as F

import normkit
from normkit import NormkitError, create
from normkit.nn import MIP, ebv


@pytest.mark.parametrize("size", [1e-2, 1.0, 1e12])
def test_polynorm_loads_its_authors_state_and_takes_any_magnitude(size):
    layer, x = create("polynorm", 9), size * (torch.randn(4, 9) + 0.5)
    layer.load_state_dict({"weight": torch.tensor([0.5, -2.0, 3.0]), "bias": torch.tensor([0.25])})
    cube, square, line = (F.rms_norm(x.double() ** k, (9,), eps=1e-6) for k in (3, 2, 1))
    assert_near(layer(x), 0.5 * cube - 2 * square + 3 * line + 0.25)


@pytest.mark.parametrize("dim", [3, 8])
def test_fold_does_not_take_polynorms_coefficients_for_a_gain(dim):
    model = nn.Sequential(nn.Linear(4, dim), create("polynorm", dim), nn.Linear(dim, 2))
    x = torch.randn(5, 4)
    expected = randomized(model).eval()(x)
    normkit.fold(model, x)
    assert_near(model(x), expected)


def test_one_feature_norm_equals_a_norm_in_every_layer():
    x, weights = torch.randn(5, 16).double(), torch.randn(3, 16, 16).double()
    plain = normalized = x
    for weight in weights:
        plain = (plain @ weight).relu()
        normalized = F.rms_norm((normalized @ weight).relu(), (16,), eps=0.0)
    assert_near(create("featurenorm", 16)(plain), normalized)
    assert_near(create("featurenorm", 16, scale=1.0)(plain), F.normalize(plain))


def test_gating_logits_are_standardized_and_keep_their_order():
    logits = 0.01 * torch.randn(7, 16).double() + 3
    y = create("gating_logitnorm", 16, scale=2.0, eps=0.0)(logits)
    assert_near(y, 2 * (logits - logits.mean(1, keepdim=True)) / logits.std(1, keepdim=True))
    assert torch.equal(y.argsort(), logits.argsort())


def test_ebv_logits_are_cosines_to_an_orthonormal_basis():
    head, x = create("ebv", 8, num_classes=5), torch.randn(3, 8)
    assert_near(head.basis @ head.basis.T, torch.eye(5))
    assert_near(head(x), F.cosine_similarity(x[:, None], head.basis, dim=2) / 0.07)


@pytest.mark.parametrize(
    ("dim", "classes", "best"), [(3, 4, 1 / 3), (3, 6, 5**-0.5), (7, 28, 1 / 3)]
)
def test_ebv_finds_known_equiangular_lines(dim, classes, best, monkeypatch):
    monkeypatch.setattr(ebv, "_COSINES_A_SLICE", 15 * 28)
    head = create("ebv", dim, num_classes=classes)
    cosines = (head.basis @ head.basis.T).abs()
    assert_near(cosines, torch.full_like(cosines, best).fill_diagonal_(1), 5e-3)
    assert head.coherence() == pytest.approx(cosines.fill_diagonal_(0).max().item())


def test_ebv_meets_a_target_or_says_what_it_reached():
    assert create("ebv", 8, num_classes=20, max_cosine=0.4).coherence() <= 0.4001
    with pytest.warns(UserWarning, match=r"reached a largest cosine of 0\.\d+, not 0.29"):
        create("ebv", 8, num_classes=20, max_cosine=0.29, steps=20)


SHAPES = {"0.weight": (64, 32), "0.bias": (64,), "1.weight": (64,), "temperature": ()}


def test_mip_output_keeps_its_size_as_its_input_shrinks():
    hyper, z = (
        create("mip", 2, shapes=SHAPES),
        torch.tensor([[0.0], [1e-3], [0.5], [1.0]]).repeat(1, 2),
    )
    assert_near(MIP.encode(torch.tensor([0.0, 1 / 3])), torch.tensor([1, 0.75**0.5, 0, 0.5]))
    predicted = hyper(z)
    assert {name: values.shape[1:] for name, values in predicted.items()} == SHAPES
    assert_near(predicted["0.weight"].std((1, 2)), torch.full((4,), (2 / 32) ** 0.5), 0.06)
    assert_near(predicted["1.weight"].mean(1), torch.ones(4), 0.03)
    assert_near(predicted["0.bias"].mean(1) + 1, torch.ones(4), 0.03)


def test_mip_learns_a_family_of_functions():
    target, x = nn.Linear(1, 1), torch.linspace(-1, 1, 5)[:, None]
    shapes = {name: parameter.shape for name, parameter in target.named_parameters()}
    hyper, slopes = (
        create("mip", 1, shapes=shapes, hidden_dims=[16]),
        torch.linspace(0, 1, 4)[:, None],
    )
    optimizer = torch.optim.Adam(hyper.parameters(), lr=0.02)
    for _ in range(120):
        optimizer.zero_grad()
        y = torch.vmap(lambda z: torch.func.functional_call(target, hyper(z), x))(slopes)
        (y - slopes[:, None] * x).square().mean().backward()
        optimizer.step()
    assert_near(y, slopes[:, None] * x, 0.05)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: create("gating_logitnorm", 1), "two experts"),
        (lambda: create("ebv", 4), "num_classes"),
        (lambda: create("ebv", 3, num_classes=4, max_cosine=0.3), "at least 0.3333"),
        (lambda: create("mip", 1), "named_parameters"),
        (lambda: create("mip", 1, shapes={"weight": 3}), "sequence of sizes"),
        (lambda: create("mip", 1, shapes=SHAPES)(torch.tensor([40.0])), "from 0 to 1"),
    ],
)
def test_mistakes_name_their_fix(call, message):
    with pytest.raises(NormkitError, match=message):
        call()
