"""BatchNorm, GroupNorm and InstanceNorm against torch's classes, at every rank."""

import pytest
import torch
from support import assert_near, exact_results, randomized, results
from torch import nn

import normkit

SHAPES = {"1d": (4, 6, 7), "2d": (4, 6, 3, 5), "3d": (4, 6, 2, 3, 5)}


@pytest.mark.parametrize("rank", SHAPES)
@pytest.mark.parametrize("name", ["batchnorm", "groupnorm", "instancenorm"])
def test_equals_torch_and_takes_its_state_dict(name, rank):
    options, theirs = {
        "batchnorm": ({}, getattr(nn, f"BatchNorm{rank}")(6)),
        "groupnorm": ({"num_groups": 2}, nn.GroupNorm(2, 6)),
        "instancenorm": ({"affine": True}, getattr(nn, f"InstanceNorm{rank}")(6, affine=True)),
    }[name]
    ours, (x, dy) = normkit.create(name, 6, **options), torch.randn(2, *SHAPES[rank])
    ours.load_state_dict(randomized(theirs).state_dict())
    assert_near(results(ours, x, dy), exact_results(theirs, x, dy))
    ours(x), theirs(x)
    assert_near(ours.eval()(x), theirs.eval()(x))


def test_groupnorm_on_channels_last_data_far_from_zero():
    x = (100 + 0.01 * torch.randn(2, 8, 16, 16)).contiguous(memory_format=torch.channels_last)
    # torch's own channels-last kernel is off by several units here.
    assert_near(
        normkit.create("groupnorm", 8, num_groups=2)(x), torch.group_norm(x.double(), 2), 1e-3
    )


@pytest.mark.parametrize(
    ("name", "shape"),
    [("batchnorm", (1, 32)), ("instancenorm", (4, 32, 1, 1)), ("groupnorm", (4, 32))],
)
def test_one_value_for_a_statistic_is_refused(name, shape):
    with pytest.raises(normkit.NormkitError, match="from one value"):
        normkit.create(name, 32)(torch.randn(shape))
