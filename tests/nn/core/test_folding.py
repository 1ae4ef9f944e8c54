"""What ``fold`` and ``swap`` make of layers with running statistics."""

import onnxruntime
import pytest
import torch
import transformers
from support import assert_near, for_methods, randomized
from support.rewrite import WIDTH, Wired, ready
from torch import nn

import normkit
from normkit.lab import GPT


def trained_gpt(variant):
    model = randomized(GPT(variant, blocks=2, width=WIDTH))
    for _ in range(6):
        model(torch.randint(256, (4, 9))).sum().backward()
    return model.eval()


@pytest.mark.slow
@for_methods("affine_in_eval", family="token")
def test_no_norm_is_left(name):
    model, (example, other) = trained_gpt(name), torch.randint(256, (2, 3, 7))
    expected = model(other)
    assert len(normkit.fold(model, example, keep_features=False).changed) == 5
    assert normkit.find(model, example) == []
    assert_near(model(other), expected)


def test_of_powernorm_only_the_group_scaling_is_left(tmp_path):
    model, (example, other) = trained_gpt("powernorm"), torch.randint(256, (2, 3, 7))
    expected = model(other)
    assert len(normkit.fold(model, example, keep_features=False).changed) == 5
    assert [site.module.state_dict() for site in normkit.find(model)] == [{}] * 5
    assert_near(model(other), expected)
    normkit.save(model, tmp_path / "model")
    fresh = GPT("powernorm", blocks=2, width=WIDTH)
    assert torch.equal(normkit.load(tmp_path / "model", fresh)(other), model(other))


@pytest.mark.parametrize("name", ["powernorm", "unifiednorm"])
def test_training_mode_is_skipped(name):
    changes = normkit.fold(trained_gpt(name).train(), torch.randint(256, (3, 7)))
    assert ["eval()" in reason for reason in changes.skipped.values()] == [True] * 5


def test_online_normalization_folds_only_without_its_guard():
    example = torch.randint(256, (3, 7))
    assert not normkit.fold(trained_gpt("onlinenorm"), example, keep_features=False).changed
    assert (
        len(
            normkit.fold(trained_gpt("onlinenorm:guard=none"), example, keep_features=False).changed
        )
        == 5
    )


@pytest.mark.parametrize("name", ["powernorm", "unifiednorm"])
def test_a_parent_that_passes_a_mask_goes_on_working(name):
    def wiring(self, x):
        return self.linear(self.norm(x, mask=x[..., 0] > 0))

    model = ready(Wired(wiring, norm=normkit.create(name, 4), linear=nn.Linear(4, 3)))
    example, other = torch.randn(2, 9, 4)
    expected = model(other)
    assert normkit.fold(model, example, keep_features=False).changed == ["norm"]
    assert_near(model(other), expected)


def test_a_swapped_in_layer_takes_a_mask_and_the_old_gain():
    model = ready(nn.Sequential(nn.RMSNorm(4, eps=1e-3)))
    x = torch.randn(9, 4)
    expected = model(x)
    assert "see the future" in " ".join(normkit.swap(model, "prepbn").notes)
    assert_near(model.train()[0](x, x[:, 0] > 0), expected)


@pytest.mark.slow
def test_onnx_runtime_runs_the_folded_model(tmp_path):
    model, (example, other) = trained_gpt("unifiednorm"), torch.randint(256, (2, 3, 7))
    expected = model(other)
    normkit.fold(model, example, keep_features=False)
    torch.onnx.export(model, (example,), tmp_path / "model.onnx", input_names=["tokens"])
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    assert_near(torch.from_numpy(session.run(None, {"tokens": other.numpy()})[0]), expected)


def test_made_up_embeddings_are_no_larger_than_the_models_own():
    config = transformers.GPT2Config(n_embd=16, n_head=2, n_layer=1, vocab_size=50)
    model, sizes = transformers.GPT2Model(config).eval(), []
    model.drop.register_forward_pre_hook(lambda _, args: sizes.append(args[0].std().item()))
    normkit.swap(model, "frozennorm")
    assert normkit.fold(model, torch.randint(50, (2, 8))).changed
    assert max(sizes) < 2 * min(sizes)
