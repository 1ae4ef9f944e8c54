"""Swapping to a layer that contains its activation, and away from one."""

import copy
import pickle

import pytest
import torch
import transformers
from support import assert_near, results
from support.rewrite import Wired, ready, snapshot
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from transformers.activations import NewGELUActivation

import normkit
from normkit import NormkitError


def image():
    return torch.randn(2, 4, 3, 3)


def to_evonorm(model, example=None, **options):
    return normkit.swap(model, "evonorm_s0", example, num_groups=2, **options)


class BasicBlock(nn.Module):
    """Wired as torchvision's: one in-place ReLU serves the first norm, and then the sum."""

    def __init__(self):
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(4, 4, 1, bias=False), nn.BatchNorm2d(4)
        self.conv2, self.bn2 = nn.Conv2d(4, 4, 1, bias=False), nn.BatchNorm2d(4)
        self.relu = nn.ReLU(inplace=True)

    def forward(self, x):
        out = self.bn2(self.conv2(self.relu(self.bn1(self.conv1(x)))))
        out += x
        return self.relu(out)

    def by_hand(self, x):
        return (self.bn2(self.conv2(self.bn1(self.conv1(x)))) + x).relu()


class BatchNormAct(nn.BatchNorm2d):
    """Built as timm's."""

    def __init__(self, activation):
        super().__init__(4)
        self.drop, self.act = nn.Dropout(0.3), activation

    def forward(self, x):
        return self.act(self.drop(super().forward(x)))


@pytest.mark.parametrize("with_example", [False, True])
@pytest.mark.parametrize(
    "kind", [nn.ReLU, nn.ReLU6, nn.SiLU, nn.Hardswish, nn.ELU, nn.PReLU, NewGELUActivation]
)
def test_the_activation_after_a_norm_goes(kind, with_example):
    model, x = nn.Sequential(ready(nn.BatchNorm2d(4)), nn.Dropout(), kind()).eval(), image()
    before = snapshot(model)
    changes = to_evonorm(model, x if with_example else None)
    assert "replaces the activation after it" in changes.details["0"]
    assert type(model[2]) is nn.Identity
    assert torch.equal(model(x), model[0].forward(x))
    changes.undo()
    assert snapshot(model) == before


@pytest.mark.parametrize("with_example", [False, True])
def test_one_relu_at_two_places_of_a_sequential_stays_at_the_other(with_example):
    relu, x = nn.ReLU(), image()
    model = nn.Sequential(nn.BatchNorm2d(4), relu, nn.Conv2d(4, 4, 1), relu)
    to_evonorm(model, x if with_example else None)
    assert torch.equal(model(x), model[2](model[0](x)).relu())


@pytest.mark.slow
def test_a_relu_that_also_serves_the_residual_sum(tmp_path):
    model, x, dy = ready(BasicBlock()), image(), image()
    before = snapshot(model)
    to_evonorm(model, x).undo()
    assert snapshot(model) == before
    changes = to_evonorm(model, x)
    assert changes.changed == ["bn1"]
    assert "normalizes nothing" in changes.skipped["bn2"]

    by_hand = Wired(lambda m, x: m.block.by_hand(x), block=model)
    expected = results(by_hand.train(), x, dy)
    repeated = Wired(lambda m, x: checkpoint(m.block, x, use_reentrant=False), block=model)
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    for twin in (model, repeated, compiled, pickle.loads(pickle.dumps(model))):
        assert_near(results(twin, x, dy), expected, floor=1)

    expected = by_hand.eval()(x)
    normkit.save(model, tmp_path)
    exported = torch.export.export(model, (x,)).module()
    for twin in (copy.deepcopy(model), exported, normkit.load(tmp_path, BasicBlock().eval())):
        assert_near(twin(x), expected)


def test_a_sum_made_in_place_on_the_output_is_still_activated():
    def wiring(m, x):
        y = m.relu(m.norm(x))
        y += x
        return m.relu(y)

    model, x = Wired(wiring, norm=nn.LayerNorm(4), relu=nn.ReLU(inplace=True)), image()
    x = x.movedim(1, -1)  # so that hooks move the channels there and back
    assert to_evonorm(model, x).changed == ["norm"]
    assert torch.equal(model(x), (model.norm(x) + x).relu())


def test_an_activation_that_training_also_uses_elsewhere_stays_there():
    def wiring(m, x):
        return m.relu(m.norm(x)) + (m.relu(x) if m.training else 0)

    model, x = Wired(wiring, norm=nn.BatchNorm2d(4), relu=nn.ReLU()).eval(), image()
    to_evonorm(model, x)
    assert torch.equal(model.train()(x), model.norm(x) + x.relu())


def test_transformers_resnet(tmp_path):
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1])
    config.layer_type = "basic"
    model, x = ready(transformers.ResNetModel(config)), torch.randn(2, 3, 16, 16)
    assert all("give an example" in reason for reason in to_evonorm(model).skipped.values())
    changes = to_evonorm(model, x)
    assert (len(changes.changed), len(changes.skipped)) == (2, 1)
    # Only the one after the residual sum is left.
    left = [name for name, module in model.named_modules() if isinstance(module, nn.ReLU)]
    assert left == ["encoder.stages.0.layers.0.activation"]
    normkit.save(model, tmp_path)
    assert torch.equal(normkit.load(tmp_path)(x).pooler_output, model(x).pooler_output)


@pytest.mark.parametrize(
    ("wiring", "reason"),
    [
        (lambda m, x: functional.relu(m.norm(x)), "relu, is a function call"),
        (lambda m, x: m.norm(x).double().relu_(), "relu, is a function call"),
        (lambda m, x: (y := m.norm(x)) * y.sigmoid(), "a swish, is a function call"),
        (lambda m, x: m.relu(y := m.norm(x)) + y, "also used without"),
        (lambda m, x: m.relu(m.norm(x)) + m.norm(-x), "only some of its calls"),
        (lambda m, x: m.relu(m.drop(m.norm(x))) + m.relu(x), "module of its own"),
        (lambda m, x: m.relu(x), "give an example that calls it"),
    ],
)
def test_an_activation_that_cannot_go_leaves_the_norm_too(wiring, reason):
    model = Wired(wiring, norm=nn.BatchNorm2d(4), relu=nn.ReLU(), drop=nn.Dropout())
    before = snapshot(model)
    assert reason in to_evonorm(model, image(), apply_act=True).skipped["norm"]
    assert snapshot(model) == before


@pytest.mark.parametrize("with_example", [False, True])
@pytest.mark.parametrize("after", [nn.Sigmoid(), nn.MaxPool2d(3, 1, 1), nn.Conv2d(4, 4, 1)])
def test_without_an_activation_the_user_chooses(after, with_example):
    model, x = nn.Sequential(nn.BatchNorm2d(4), after), image()
    example = x if with_example else None
    assert "apply_act=True adds one" in to_evonorm(model, example).skipped["0"]
    assert "adds an activation" in to_evonorm(model, example, apply_act=True).details["0"]
    assert model[1] is after


def test_apply_act_false_leaves_the_activation():
    model, x = nn.Sequential(nn.BatchNorm2d(4), nn.ReLU()), image()
    to_evonorm(model, apply_act=False)
    assert torch.equal(model(x), x.relu())


@pytest.mark.slow
@pytest.mark.parametrize("by_way_of_groupnorm", [False, True])
def test_an_activation_inside_a_norm_goes_and_its_dropout_stays(by_way_of_groupnorm, tmp_path):
    def build():
        return ready(nn.Sequential(BatchNormAct(nn.SiLU(inplace=True))))

    model, x = build(), image()
    if by_way_of_groupnorm:
        normkit.swap(model, "groupnorm", num_groups=2)
    before, old = snapshot(model), model(x)
    changes = to_evonorm(model)
    assert torch.equal(model(x), model[0].forward(x))
    assert model.train()(x).eq(0).any()
    normkit.save(model.eval(), tmp_path)
    assert torch.equal(normkit.load(tmp_path, build())(x), model(x))
    changes.undo()
    assert snapshot(model) == before
    assert torch.equal(model(x), old)


def test_swapping_away_gives_the_activation_back(tmp_path):
    model, x = ready(BasicBlock()), image()
    to_evonorm(model, x)
    assert "then silu" in normkit.swap(model, "instancenorm", x, where="bn1").details["bn1"]
    inner = functional.silu(model.bn1.forward(model.conv1(x)))
    assert_near(model(x), (model.bn2(model.conv2(inner)) + x).relu())
    normkit.swap(model, "evonorm_b0", x)
    inner = model.bn1.forward(model.conv1(x))
    assert_near(model(x), (model.bn2(model.conv2(inner)) + x).relu())
    normkit.save(model, tmp_path)
    assert torch.equal(normkit.load(tmp_path, BasicBlock().eval())(x), model(x))


def test_a_failed_swap_leaves_the_activations():
    model = nn.Sequential(nn.BatchNorm2d(32), nn.ReLU(), nn.BatchNorm2d(40), nn.ReLU())
    before = snapshot(model)
    with pytest.raises(NormkitError, match="40 channels do not split into 32 groups"):
        normkit.swap(model, "evonorm_s0", num_groups=32)
    assert snapshot(model) == before


def test_an_activation_stays_for_a_path_that_the_example_does_not_take():
    class TwoHeads(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.relu, self.extra = nn.BatchNorm2d(4), nn.ReLU(), nn.Conv2d(4, 4, 1)

        def forward(self, x, extra=False):
            y = self.relu(self.norm(x))
            return self.relu(self.extra(y)) if extra else y

    model, x = TwoHeads().eval(), torch.randn(2, 4, 3, 3)
    normkit.swap(model, "evonorm_b0", x)
    assert torch.equal(model(x), model.norm(x))
    assert torch.equal(model(x, extra=True), model.extra(model.norm(x)).relu())
