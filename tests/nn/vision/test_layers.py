"""What the vectors and the contracts leave open about the feature-map layers."""

import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import assert_near, bare, exact_results, randomized, results, trained
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import normkit
from normkit import NormkitError
from normkit.nn import ELA, GDN, MomentExchange, PositionalNorm, RegionNormB, RegionNormL

DIM = 64
ANY_RANK = [
    *(f"evonorm_{series}{index}" for series in "bs" for index in range(3)),
    *("bcn", "gdn", "pcnorm", "ccnorm", "scnorm", "pono", "iln", "mean_only_batchnorm"),
]
for_running = pytest.mark.parametrize(
    ("name", "options"),
    [
        *((name, {}) for name in ("evonorm_b0", "pcnorm", "mean_only_batchnorm", "bcn")),
        ("bcn", {"estimate": True}),
    ],
    ids=str,
)


def state(layer):
    return [buffer.clone() for buffer in layer.buffers()]


@pytest.mark.parametrize("name", ANY_RANK)
def test_positions_may_lie_on_one_two_or_three_axes(name):
    layer, (x, dy) = trained(name, DIM, torch.float64), torch.randn(2, 3, DIM, 4, 6).double()
    expected = [tensor.flatten() for tensor in results(layer, x, dy)]
    for shape in [(3, DIM, 24), (3, DIM, 2, 3, 4)]:
        actual = results(layer, x.view(shape), dy.view(shape))
        assert_near([tensor.flatten() for tensor in actual], expected, floor=1)
    volume = x.view(3, DIM, 2, 3, 4).contiguous(memory_format=torch.channels_last_3d)
    assert layer(volume).is_contiguous(memory_format=torch.channels_last_3d)


@pytest.mark.parametrize("name", [*ANY_RANK, "regionnorm_b"])
def test_far_from_zero_and_beyond_float16_squares(name):
    layer, noise = trained(name, DIM), torch.randn(3, DIM, 4, 6)
    for x, tolerance in [(100 + 0.01 * noise, 1e-5), ((1e3 * noise).half(), None)]:
        assert_near(results(layer, x, x)[0], exact_results(layer, x, x)[0], tolerance)


@for_running
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_moves_the_statistics_once(name, options, reentrant):
    plain, batches = trained(name, DIM, **options), torch.randn(3, 2, DIM, 5)
    repeated, leaves = copy.deepcopy(plain), [batches.clone().requires_grad_() for _ in range(2)]
    sum(plain(x).sin().sum() for x in leaves[0]).backward()
    sum(checkpoint(repeated, x, use_reentrant=reentrant).sin().sum() for x in leaves[1]).backward()
    assert_near([leaves[1].grad, *state(repeated)], [leaves[0].grad, *state(plain)])


@for_running
def test_an_empty_or_non_finite_batch_leaves_the_statistics(name, options):
    layer, x = trained(name, DIM, **options), torch.randn(2, DIM, 5)
    before = state(layer)
    layer(x[:0])
    for poison in (torch.inf, torch.nan):
        x[0, 3, 1] = poison
        layer(x)
    torch.testing.assert_close(state(layer), before, rtol=0, atol=0)


@for_running
def test_a_half_layer_keeps_its_statistics_in_float32(name, options):
    wide, x = bare(name, DIM, **options, momentum=1e-4), (3 * torch.randn(2, DIM, 5)).bfloat16()
    half = copy.deepcopy(wide).bfloat16()
    half(x), wide(x.float())
    torch.testing.assert_close(state(half), state(wide), rtol=0, atol=0)


@pytest.mark.slow
def test_compiled_micro_batch_bcn_moves_the_same_statistics():
    layer, (x, dy) = trained("bcn", DIM, estimate=True), torch.randn(2, 1, DIM, 5)
    compiled = torch.compile(copy.deepcopy(layer), fullgraph=True, backend="aot_eager")
    steps = []
    for one in (compiled, layer):
        y = one(x.requires_grad_())
        steps.append([y, *torch.autograd.grad(y, x, dy), *state(one)])
    assert_near(*steps)


def test_mean_only_is_batchnorm_with_its_division_undone():
    ours, theirs = randomized(normkit.create("mean_only_batchnorm", 3)), nn.BatchNorm2d(3)
    x, bias = 2 * torch.randn(4, 3, 5, 5) + 1, ours.bias[:, None, None]
    deviation = (x.var((0, 2, 3), correction=0, keepdim=True) + 1e-5).sqrt()
    assert_near(ours(x), theirs(x) * deviation + bias)
    deviation = (theirs.running_var[:, None, None] + 1e-5).sqrt()
    assert_near(ours.eval()(x), theirs.eval()(x) * deviation + bias)


@settings(max_examples=20)
@given(st.integers(0, 999), st.lists(st.integers(2, 4), min_size=1, max_size=3), st.floats(0, 1))
def test_each_region_is_an_instance_norm_of_its_own_pixels(seed, sizes, share):
    torch.manual_seed(seed)
    layer = randomized(RegionNormB(3, eps=1e-30, per_sample=True)).double()
    x, holes = torch.randn(1, 3, *sizes).double(), torch.rand(sizes) < share
    y = layer(x, holes[None, None])
    parts = [(holes, layer.hole_weight, layer.hole_bias), (~holes, layer.weight, layer.bias)]
    for region, weight, bias in parts:
        if region.sum() > 1:
            expected = functional.instance_norm(x[:, :, region], weight=weight, bias=bias, eps=0)
            assert_near(y[:, :, region], expected, 1e-9)
    assert y.isfinite().all()


def test_nan_in_the_holes_stays_there():
    x, holes = torch.randn(2, 3, 4, 4), torch.rand(2, 1, 4, 4) < 0.5
    clean, spoiled = (RegionNormB(3)(v, holes) for v in (x, x.masked_fill(holes, torch.nan)))
    assert torch.equal(clean.masked_fill(holes, 0), spoiled.masked_fill(holes, 0))


@pytest.mark.parametrize("spatial_dims", [1, 3])
def test_learned_regions_at_other_ranks(spatial_dims):
    layer = RegionNormL(3, threshold=0.5, kernel_size=3, spatial_dims=spatial_dims)
    x = torch.randn(2, 3, *[4] * spatial_dims)
    a = layer.to_map(torch.stack([x.mean(1), x.amax(1)], 1)).sigmoid()
    assert_near(layer(x), RegionNormB(3)(x, a >= 0.5) * (1 + layer.to_scale(a)) + layer.to_shift(a))


@settings(max_examples=20)
@given(st.integers(0, 999), st.booleans(), st.lists(st.integers(1, 3), max_size=3))
def test_invert_undoes_gdn(seed, simplified, sizes):
    torch.manual_seed(seed)
    layer = randomized(GDN(5, simplified=simplified)).double()
    x = 3 * torch.randn(2, 5, *sizes).double() * (torch.rand(2, 5, *sizes) < 0.8)
    back = layer.invert(layer(x.requires_grad_()))
    assert_near(back, x, 1e-10, floor=1)
    assert_near(torch.autograd.grad(back.sum(), x)[0], torch.ones_like(x), 1e-9)


def test_a_gdn_entry_below_its_bound_can_only_come_back():
    layer, x = GDN(2), torch.ones(1, 2)
    layer.gamma.data[0, 1] = -1
    lower, higher = (torch.autograd.grad(sign * layer(x).sum(), layer.gamma)[0] for sign in (1, -1))
    assert lower[0, 1] < 0  # a smaller output wants a larger entry
    assert higher[0, 1] == 0


def test_attach_clips_ilns_rho():
    layer = normkit.create("iln", 3)
    optimizer = torch.optim.SGD(layer.parameters(), lr=1.0)
    layer.rho.grad = torch.tensor([2.0, -0.5, -2.0])
    with normkit.attach(layer, optimizer):
        optimizer.step()
    assert layer.rho.tolist() == [0.0, 0.5, 1.0]


@pytest.mark.parametrize(("over", "axes"), [("c", [2]), ("hw", [3, 4]), ("chw", [2, 3, 4])])
@pytest.mark.parametrize("num_groups", [1, 2])
def test_moments_and_labels_follow_one_permutation(over, axes, num_groups):
    layer = MomentExchange(6, lam=0.7, over=over, num_groups=num_groups)
    x, labels = torch.randn(5, 6, 3, 4).double(), torch.arange(5)
    y, order = layer(x), layer.permutation
    assert sorted(order.tolist()) == labels.tolist() != order.tolist()
    groups = x.unflatten(1, (num_groups, -1))
    variance, mean = torch.var_mean(groups, axes, keepdim=True)
    deviation = (variance + 1e-5).sqrt()
    assert_near(y, ((groups - mean) / deviation * deviation[order] + mean[order]).view_as(x))
    logits = y.mean((2, 3))
    soft = 0.7 * torch.eye(6).double()[labels] + 0.3 * torch.eye(6).double()[order]
    loss = layer.loss(functional.cross_entropy, logits, labels)
    assert_near(loss, functional.cross_entropy(logits, soft))


def test_moment_exchange_spares_eval_and_a_share_of_batches():
    layer, x, labels = MomentExchange(3, p=0.25), torch.randn(9, 3, 2), torch.arange(9.0)
    spared = 0
    for _ in range(200):
        same = torch.equal(layer(x), x)
        assert same == torch.equal(layer.permutation, torch.arange(9))
        spared += same
    assert 130 < spared < 170
    assert layer.eval()(x) is x
    assert layer.loss(functional.mse_loss, labels, labels) == 0


def test_a_random_exchange_under_checkpointing_and_compile():
    layer, x = MomentExchange(3), torch.randn(6, 3, 2, requires_grad=True)
    compiled = torch.compile(layer, fullgraph=True, backend="eager")
    for run in (lambda x: checkpoint(layer, x, use_reentrant=False), compiled):
        (actual,) = torch.autograd.grad(run(x).sin().sum(), x)
        assert_near(actual, torch.autograd.grad(layer(x, layer.permutation).sin().sum(), x)[0])


def test_a_permutation_that_reaches_no_loss_is_noticed():
    layer, x = MomentExchange(3), torch.randn(4, 3, 2)
    layer(x)
    with pytest.warns(UserWarning, match="never reached a loss"):
        layer(x)


def test_the_moment_shortcut_restores_the_input():
    layer, x = PositionalNorm(5), torch.randn(2, 5, 3, 4)
    assert_near(layer.restore(layer(x), *layer.moments(x)), x)


@pytest.mark.parametrize("group_width", [1, 8])
def test_ela_against_torchs_layers(group_width):
    layer, x = randomized(ELA(32, group_width=group_width)), torch.randn(2, 32, 5, 7)
    conv = nn.Conv1d(32, 32, 7, padding=3, groups=32 // group_width, bias=False)
    gate = nn.ModuleDict({"conv": conv, "norm": nn.GroupNorm(16, 32)})
    gate.load_state_dict(layer.state_dict())

    def attend(profile):
        return gate.norm(gate.conv(profile)).sigmoid()

    assert_near(layer(x), x * attend(x.mean(3))[..., None] * attend(x.mean(2))[:, :, None])
    assert_near(layer(x[:, :, 0]), x[:, :, 0] * attend(x[:, :, 0]))
    assert_near(
        layer(x[:, :, None])[:, :, 0], layer(x) * attend(x.mean((2, 3))[..., None])[..., None]
    )


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        *((name, (4, 32, 1, 1)) for name in ("evonorm_b0", "evonorm_s0", "bcn", "scnorm", "iln")),
        *((name, (1, 32, 1, 1)) for name in ("evonorm_b1", "pcnorm", "regionnorm_l")),
        ("mean_only_batchnorm", (1, 32)),
        ("pono", (4, 1, 3, 3)),
        ("moex", (4, 1, 3, 3)),
    ],
)
def test_one_value_for_a_statistic_is_refused(name, shape):
    with pytest.raises(
        NormkitError, match=rf"from one value .* \({shape[0]}, {shape[1]}.* Give it"
    ):
        normkit.create(name, shape[1])(torch.randn(shape))


X = torch.ones(2, 4, 3, 3)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: RegionNormB(4)(X, X[:, 0]), r"\(2, 3, 3\).*\(2, 4, 3, 3\).*\(2, 1, 3, 3\)"),
        (lambda: RegionNormB(4)(X, X), "one channel"),
        (lambda: RegionNormB(4)(X, X[:1, :1]), "each sample"),
        (lambda: RegionNormB(4)(X, 255 * X[:, :1]), "255. Threshold it"),
        (lambda: RegionNormB(4)(X, None), "pass zeros"),
        (lambda: RegionNormL(4)(X[0, None, :, 0]), r"size, size\).*\(1, 4, 3\).*spatial_dims"),
        (lambda: RegionNormL(4, kernel_size=4), "odd"),
        (lambda: normkit.create("evonorm_s0", 48), "48 channels .* 32 groups.* such as 16"),
        (lambda: normkit.create("bcn", 48), "48 channels .* 32 groups"),
        (lambda: ELA(48, group_width=5), "divides 48"),
        (lambda: ELA(16)(torch.ones(2, 16)), "needs positions"),
        (lambda: GDN(4).invert(9 * X), "No input makes"),
        (lambda: GDN(4, inverse=True).invert(X), "encoder's layer"),
        (lambda: PositionalNorm.restore(X, X[:, :1, :2], X), r"\(2, 1, 2, 3\).*\(2, 4, 3, 3\)"),
        (lambda: MomentExchange(4)(X, torch.arange(3)), r"\(3,\).*\(2, 4, 3, 3\)"),
        (lambda: MomentExchange(4, over="nhw"), "Choose from: c, chw, hw"),
    ],
)
def test_mistakes_name_their_fix(call, message):
    with pytest.raises(NormkitError, match=message):
        call()
