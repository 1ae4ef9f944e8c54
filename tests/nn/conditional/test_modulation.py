"""Layers that take a condition, against torch's own ops and their definitions."""

import copy

import pytest
import torch
from support import assert_near, randomized
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import normkit
from normkit import NormkitError, create

POSITIONS = [(5,), (3, 4), (2, 3, 2)]


def randn(*shape):
    return torch.randn(shape, dtype=torch.float64)


@pytest.mark.parametrize("positions", POSITIONS, ids=len)
@pytest.mark.parametrize("norm", ["batch", "instance"])
def test_spade_at_each_rank(positions, norm):
    options = {"cond_dim": 2, "hidden_dim": 3, "spatial_dims": len(positions), "norm": norm}
    layer = create("spade", 4, **options).double()
    x, cond = randn(3, 4, *positions), randn(3, 2, *[2 * size for size in positions])
    h = layer.shared(cond[(..., *[slice(None, None, 2)] * len(positions))]).relu()
    z = F.batch_norm(x, None, None, training=True) if norm == "batch" else F.instance_norm(x)
    assert_near(layer(x, cond), z * (1 + layer.to_scale(h)) + layer.to_shift(h))


@pytest.mark.parametrize("positions", POSITIONS, ids=len)
@pytest.mark.parametrize("name", ["adain", "adalin", "gdwct"])
def test_the_arrangement_of_positions_does_not_matter(name, positions):
    layer = create(
        name, 4, **{"num_groups": 2, "hidden_dim": 3} if name == "gdwct" else {}
    ).double()
    x = randn(2, 4, *positions)
    more = {"adain": [x.exp()], "adalin": [randn(2, 4), randn(2, 4)], "gdwct": [randn(2, 4)]}[name]
    x_planar, *more_planar = (t.flatten(2)[..., None] if t.dim() > 2 else t for t in (x, *more))
    assert_near(layer(x, *more), layer(x_planar, *more_planar).view(x.shape))


@pytest.mark.parametrize("name", ["fade", "gdwct"])
def test_constant_input_gives_finite_gradients(name):
    layer = create(name, 8, **{"cond_dim": 8} if name == "fade" else {"hidden_dim": 3})
    x = torch.zeros(2, 8, 3, 3, requires_grad=True)
    layer(x, x if name == "fade" else x[..., 0, 0]).square().sum().backward()
    assert all(leaf.grad.isfinite().all() for leaf in (x, *layer.parameters()))


def test_masked_adain_is_adain_on_the_selected_pixels():
    layer = create("adain", 3, alpha=0.7)
    x, style = randn(2, 3, 4, 4).requires_grad_(), randn(2, 3, 3, 5).requires_grad_()
    coarse = torch.tensor([[[[1.0, 0], [0, 0]]], [[[0, 1], [1, 1]]]])
    mask, style_mask = torch.kron(coarse, torch.ones(2, 2)).bool(), torch.rand(2, 1, 3, 5) > 0.4
    y = layer(x, style.masked_fill(~style_mask, torch.nan), coarse, style_mask)
    expected = x.clone()
    for n in range(2):
        content, styled = x[n][:, mask[n, 0]], style[n][:, style_mask[n, 0]]
        expected[n][:, mask[n, 0]] = layer(content[None], styled[None])[0]
    dy = torch.randn_like(y)
    assert_near(y, expected)
    assert_near(*(torch.autograd.grad(result, (x, style), dy) for result in (y, expected)))


@pytest.mark.parametrize(("of_style", "of_content"), [(0.6, None), (0.7, 0.5), (0.7, 0.0)])
def test_content_aware_adain_mixes_the_moments(of_style, of_content):
    x, style = randn(2, 3, 4, 4), 3 * randn(2, 3, 2, 5) + 1
    y = create("adain", 3, alpha=of_style, content_weight=of_content, eps=0.0)(x, style)
    own = 1 - of_style if of_content is None else of_content
    for moment in (torch.mean, torch.std):
        assert_near(moment(y, (2, 3)), of_style * moment(style, (2, 3)) + own * moment(x, (2, 3)))


def test_cross_modal_adain_spans_the_real_tokens():
    layer, text, image = create("adain", 6, axis=-1, eps=0.0), randn(2, 5, 6), randn(2, 4, 6)
    (s_t, m_t), (s_i, m_i) = (torch.std_mean(t, 1, keepdim=True) for t in (text, image))
    assert_near(layer(text, image), (text - m_t) / s_t * s_i + m_i)
    padded = layer(text, image, (torch.arange(5) < 3).expand(2, 5))
    assert_near(padded, torch.cat([layer(text[:, :3], image), text[:, 3:]], 1))


def test_attach_clips_rho_which_can_then_come_back():
    layer, x, ones = create("adalin", 2), torch.randn(1, 2, 5), torch.ones(1, 2)
    optimizer = torch.optim.SGD(layer.parameters(), lr=1.0)
    with normkit.attach(layer, optimizer):
        layer.rho.grad = torch.tensor([-5.0, 5.0])
        optimizer.step()
    assert layer.rho.tolist() == [1.0, 0.0]
    assert torch.autograd.grad(layer(x, ones, ones).exp().sum(), layer.rho)[0].all()


def gdwct(**options):
    return create("gdwct", 6, num_groups=2, hidden_dim=8, **options).double()


def test_gdwct_losses_follow_their_definitions():
    layer, eye = gdwct(whitening_weight=2.0, coloring_weight=3.0), torch.eye(3).double()
    x, style = randn(4, 6, 3, 5), randn(4, 6)
    layer(x, style)
    copy.deepcopy(layer)  # with a loss pending
    covariances = torch.stack([group.cov() for group in x.movedim(1, 0).reshape(2, 3, -1)])
    colors = layer.color_mlp(style.view(8, 3)).view(8, 3, 3)
    cosines = F.cosine_similarity(colors[..., None], colors[:, :, None], dim=1)
    expected = 2 * (covariances + 1e-5 * eye - eye).abs().mean() + 3 * (cosines - eye).abs().mean()
    assert_near(layer.auxiliary_loss(), expected)
    layer.eval()(x, style)
    assert layer.auxiliary_loss() is None


def test_gdwct_losses_whiten_an_encoder_and_make_the_colors_orthogonal():
    encoder, layer = nn.Conv1d(6, 6, 1).double(), gdwct(whitening_weight=1.0, coloring_weight=1.0)
    x = randn(2, 6, 40) + randn(2, 1, 40)  # channels with a correlation of one half
    model, style = nn.ModuleList([encoder, layer]), randn(2, 6)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
    with normkit.attach(model, optimizer) as attached:
        for step in range(150):
            optimizer.param_groups[0]["lr"] = 0.03 * (1 - step / 150)
            optimizer.zero_grad()
            layer(encoder(x), style)
            attached.auxiliary_loss().backward()
            optimizer.step()
    assert_near(encoder(x).movedim(1, 0).flatten(1)[:3].cov(), torch.eye(3), 0.02)
    directions = F.normalize(layer.color_mlp(style[0, :3]).view(3, 3), dim=0)
    assert_near(directions.T @ directions, torch.eye(3), 0.05)


def test_gdwct_losses_under_checkpointing():
    layer, x, style = gdwct(), randn(2, 6, 4).requires_grad_(), randn(2, 6)

    def gradients(y):
        return torch.autograd.grad(y.sin().sum() + layer.auxiliary_loss(), [x, *layer.parameters()])

    expected = gradients(layer(x, style))
    assert_near(gradients(checkpoint(layer, x, style, use_reentrant=False)), expected)
    assert layer.auxiliary_loss() is None
    with pytest.raises(NormkitError, match="use_reentrant=False"):
        checkpoint(layer, x, style, use_reentrant=True)


def attentive(scheme):
    return randomized(create("attentive_batchnorm", 4, scheme=scheme, hidden_dim=3)).double()


both_schemes = pytest.mark.parametrize("scheme", ["pooled", "self_attention"])
LENGTHS = [5, 2, 0]
REAL = torch.arange(5) < torch.tensor(LENGTHS)[:, None]


@both_schemes
@pytest.mark.parametrize("training", [True, False])
def test_attentive_batchnorm_is_its_definition_on_the_real_frames(scheme, training):
    layer, x = attentive(scheme).train(training), randn(3, 5, 4).requires_grad_()
    plain = nn.BatchNorm1d(4, affine=False).double().train(training)
    expected = []
    for h in plain(x[REAL]).split(LENGTHS):
        if scheme == "pooled":
            e = layer.project(h).tanh()
            context = e.mean(1).softmax(0) @ e
        else:
            context = F.scaled_dot_product_attention(*layer.project(h).chunk(3, 1))
        gain, shift = layer.weight + layer.to_scale(context), layer.bias + layer.to_shift(context)
        expected.append(gain * h + shift)
    y, expected = layer(x.masked_fill(~REAL[..., None], torch.nan), REAL), torch.cat(expected)
    assert y[~REAL].isnan().all()
    assert_near([y[REAL], layer.running_var], [expected, plain.running_var])
    leaves, dy = [x, *layer.parameters()], torch.randn_like(expected)
    assert_near(*(torch.autograd.grad(result, leaves, dy) for result in (y[REAL], expected)))


@both_schemes
@pytest.mark.parametrize("training", [True, False])
def test_attentive_batchnorm_keeps_a_token_mask_through_a_checkpoint(scheme, training):
    layer, x = attentive(scheme).train(training), randn(3, 5, 4).requires_grad_()
    twin = copy.deepcopy(layer)
    with normkit.token_mask(layer, REAL):
        y = checkpoint(layer, x, use_reentrant=False)
    assert_near(*(torch.autograd.grad(result.sin().sum(), x) for result in (y, twin(x, REAL))))
    assert torch.equal(layer.running_mean, twin.running_mean)


def ones(*shape):
    return torch.ones(shape)


MAP = ones(2, 4, 3, 3)


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("spade", (MAP, ones(1, 2, 6, 6)), r"\(1, 2, 6, 6\).*\(2, 4, 3, 3\).*\(2, 2, any, any\)"),
        ("spade", (MAP, ones(2, 2, 0, 6)), r"\(2, 2, 0, 6\)"),
        ("spade", (MAP, ones(2, 6, 6).long()), "int64.*one-hot"),
        ("spade", (ones(2, 4, 3), ones(2, 2, 3)), r"\(2, 4, 3\).*spatial_dims"),
        ("fade", (MAP, ones(2, 2, 1, 1)), r"\(2, 2, 1, 1\).*\(2, 2, 3, 3\).*SPADE"),
        ("fade", (MAP, None), "NoneType"),
        ("fade", (ones(1, 4, 1, 1), ones(1, 2, 1, 1)), r"one value.*\(1, 4, 1, 1\)"),
        ("adain", (MAP, ones(2, 1, 3, 3)), r"\(2, 1, 3, 3\).*\(2, 4, any, any\)"),
        ("adain", (MAP, ones(2, 4, 1, 1)), r"two positions.*\(2, 4, 3, 3\).*\(2, 4, 1, 1\)"),
        ("adain", (MAP, MAP, ones(2, 3, 3)), r"mask of shape \(2, 3, 3\).*\(2, 1, any, any\)"),
        ("adain", (MAP, MAP, None, ones(2, 1, 3, 3) / 2), "style_mask must hold only 0 and 1"),
        ("adain", (MAP, MAP, F.pad(ones(2, 1, 1, 1), (0, 2, 0, 2))), r"fewer than two.*\(2, 4, 3"),
        ("adalin", (MAP, ones(2, 4), ones(4)), r"shift of shape \(4,\).*needs \(2, 4\)"),
        ("adalin", (ones(2, 4, 1), ones(2, 4), ones(2, 4)), "one value"),
        ("gdwct", (MAP, MAP), r"style of shape \(2, 4, 3, 3\).*needs \(2, 4\)"),
        ("gdwct", (ones(1, 4, 1), ones(1, 4)), "one value"),
        ("attentive_batchnorm", (ones(2, 3, 4), ones(2, 4)), r"\(2, 3\).*\(2, 4\)"),
        ("attentive_batchnorm", (ones(1, 2, 4), [[1, 0]]), r"one real frame.*\(1, 2, 4\)"),
        ("attentive_batchnorm", (ones(3, 4),), r"x\[None\]"),
        ("msgnorm", (ones(7, 4), ones(3, 4)), r"\(3, 4\).*\(7, 4\).*Aggregate"),
    ],
)
def test_bad_input_names_the_shapes_and_moves_no_state(name, arguments, message):
    options = {"spade": {"cond_dim": 2}, "fade": {"cond_dim": 2}, "gdwct": {"num_groups": 2}}
    layer = create(name, 4, **options.get(name, {}))
    before = copy.deepcopy(layer.state_dict())
    with pytest.raises(NormkitError, match=message):
        layer(*arguments)
    torch.testing.assert_close(layer.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("spade", {}, "cond_dim"),
        ("spade", {"cond_dim": 2, "kernel_size": 2}, "odd"),
        ("fade", {"cond_dim": 2, "norm": "batchnorm"}, "Did you mean 'batch'"),
        ("fade", {"cond_dim": 2, "spatial_dims": 4}, "1, 2 or 3"),
        ("adain", {"axis": 2}, "1 or -1"),
        ("gdwct", {}, "12 channels do not split into 8 groups.*such as 4"),
        ("attentive_batchnorm", {"scheme": "attention"}, "Did you mean 'self_attention'"),
    ],
)
def test_bad_options_name_their_fix(name, options, message):
    with pytest.raises(NormkitError, match=message):
        create(name, 12, **options)
