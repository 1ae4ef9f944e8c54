"""Re-estimating BatchNorms and tweaking norms, around a user's quantizer."""

import collections
import copy

import pytest
import torch
import transformers
from support import assert_near
from support.adapt import WIDTH, accuracy, blobs, classifier, rounding
from support.rewrite import Block, PreLN, Wired, ids, ready, snapshot
from torch import nn
from torch.nn.utils import parametrize

import normkit
from normkit import adapt


def shrinking(model):
    """Rounds towards zero on a coarse grid, so that every activation shrinks."""
    for weight in (model[0].weight, model[3].weight):
        weight.copy_((0.25 * weight * 32).trunc() / 32)


@pytest.mark.slow
@pytest.mark.parametrize("source", [{"data": blobs(seed=2)[0]}, {"shape": (64, WIDTH)}])
def test_reestimation_repairs_a_quantized_model(source):
    model, data = classifier(), blobs()
    before = snapshot(model)
    with torch.no_grad():
        shrinking(damaged := copy.deepcopy(model))
    changes = adapt.reestimate(model, shrinking, **source)
    assert accuracy(damaged, *data) < 0.7
    assert accuracy(model, *data) > 0.95
    model.double()
    changes.undo()
    assert torch.equal(model(data[0].double()), classifier().double()(data[0].double()))
    assert snapshot(model.float()) == before


@pytest.mark.slow
def test_synthesized_batches_fit_the_statistics_or_raise_their_classes():
    model = classifier().train()
    before, x = snapshot(model), adapt.synthesize(model, (64, WIDTH))
    chosen = adapt.synthesize(model, (4, WIDTH), classes=[3, 2, 1, 0], steps=50)
    assert snapshot(model) == before
    assert all(parameter.grad is None for parameter in model.parameters())
    variance, mean = torch.var_mean(model.eval()[:4](x), 0, correction=0)
    assert_near([mean, variance], [model[4].running_mean, model[4].running_var], 0.05)
    assert model(chosen).argmax(1).tolist() == [3, 2, 1, 0]
    for call, message in [
        (lambda: adapt.synthesize(model, (4, WIDTH), classes=4), "do not index logits"),
        (lambda: adapt.synthesize(model, (4, 3)), "fails on the example"),
        (lambda: adapt.synthesize(classifier(nn.LayerNorm), (4, WIDTH)), "no BatchNorm"),
        (lambda: adapt.reestimate(model, shrinking), "either data"),
    ]:
        with pytest.raises(normkit.NormkitError, match=message):
            call()


def plain_tweaking(blocks, streams, quantize, lr):
    """The paper's loop, written for a known chain of blocks."""
    for index, block in enumerate(blocks):
        teacher = copy.deepcopy(block)
        quantize(block)
        optimizer = torch.optim.Adam(block.norm.parameters(), lr * (1 + 5 * index / len(blocks)))
        for x in streams:
            wanted, got = (m(x).flatten(0, 1) for m in (teacher, block))
            variances = wanted.var(0, correction=0) - got.var(0, correction=0)
            optimizer.zero_grad()
            ((wanted.mean(0) - got.mean(0)).abs() + variances.abs()).mean().backward()
            optimizer.step()
        streams = [block(x).detach() for x in streams]


def test_tweaking_equals_a_plain_loop_and_runs_the_model_once_a_batch():
    model, data, passes = ready(PreLN(dropout=0.5)).double(), list(ids(6, 4, 5)), []
    peer = copy.deepcopy(model)
    plain_tweaking(peer.blocks, [peer.embedding(x).detach() for x in data], rounding(3), 1e-3)
    model.train().embedding.register_forward_hook(lambda *_: passes.append(1))
    before, changes = snapshot(model), adapt.tweak_norms(model, rounding(3), iter(data), lr=1e-3)
    torch.testing.assert_close(model.state_dict(), peer.state_dict())
    assert len(passes) == len(data) + 2  # two more find the norms and the blocks
    assert list(changes.skipped) == ["norm"]
    assert all(parameter.grad is None for parameter in model.parameters())
    changes.undo()
    assert snapshot(model) == before


def test_blocks_that_are_no_plain_chain_get_their_real_inputs():
    def wiring(m, x):
        return m.blocks[0](m.blocks[2](m.blocks[1](x).mul_(2)).sin())

    model, x, seen = ready(Wired(wiring, blocks=PreLN().blocks)), torch.randn(9, 16), []

    def quantize(block, inputs):
        seen.append(inputs[0][0][0])
        rounding(3)(block)

    adapt.tweak_norms(model, quantize, x, lr=1e-2)
    second = 2 * model.blocks[1](x)
    assert_near(seen, [x, second, model.blocks[2](second).sin()], 1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_tweaking_repairs_a_quantizer_that_shrinks_weights(dtype):
    model, data = ready(PreLN(bias=False)).to(dtype), list(ids(4, 8, 6))
    expected = model(data[0])

    def quantize(block):
        block.up.weight.data *= 0.6
        block.gate.weight.data *= 0.6

    damaged = copy.deepcopy(model)
    for block in damaged.blocks:
        quantize(block)
    adapt.tweak_norms(model, quantize, data, lr=0.02, lr_growth=0, epochs=20)
    assert (model(data[0]) - expected).norm() < (damaged(data[0]) - expected).norm() / 2


def t5():
    sizes = {"d_model": 8, "d_ff": 8, "d_kv": 4, "num_heads": 2, "vocab_size": 50}
    return transformers.T5Model(transformers.T5Config(num_layers=2, **sizes))


def gpt2():
    config = transformers.GPT2Config(n_layer=2, n_embd=8, n_head=2, vocab_size=50)
    return transformers.GPT2Model(config)


@pytest.mark.slow
@pytest.mark.parametrize(("build", "count"), [(gpt2, 4), (t5, 10)])
def test_transformers_are_tweaked_whatever_their_padding_holds(build, count):
    model, tokens, states = ready(build()), ids(3, 6), []
    mask = torch.arange(6) < torch.tensor([[6], [4], [2]])
    extra = {"decoder_input_ids": ids(3, 4)} if build is t5 else {}
    for filler in (0, 7):
        batch = {"input_ids": tokens.where(mask, filler), "attention_mask": mask.long(), **extra}
        changes = adapt.tweak_norms(model, rounding(3), [batch] * 2, lr=1e-2)
        assert len(changes.changed) == count
        states.append(copy.deepcopy(model.state_dict()))
        changes.undo()
    torch.testing.assert_close(*states)


class Halved(nn.Module):
    def forward(self, weight):
        return weight / 2


def rebuilding(block):
    parametrize.register_parametrization(block.up, "weight", Halved())
    block.down, block.norm = copy.deepcopy(block.down), copy.deepcopy(block.norm)
    block.gate.weight = nn.Parameter(block.gate.weight.round())
    block.register_forward_hook(lambda module, args, y: 1.1 * y)
    block.is_quantized = True


def test_whatever_a_quantizer_does_is_undone_also_after_an_error():
    model = ready(PreLN())
    before = snapshot(model)
    changes = adapt.tweak_norms(model, rebuilding, ids(), blocks="blocks.[01]")
    assert changes.changed == ["blocks.0.norm", "blocks.1.norm"]
    changes.undo()

    def detaching(block):
        block.register_forward_hook(lambda module, args, y: y.detach())

    for quantize, message in [
        (lambda block: Block(), "returned another module"),
        (detaching, "No gradient passes"),
        (lambda block: block.up.weight.fill_(torch.nan), "inf or NaN"),
        (lambda block: setattr(block, "norm", nn.Identity()), "no float 'norm.weight'"),
        ("int4", "must be a function"),
    ]:
        with pytest.raises(normkit.NormkitError, match=message):
            adapt.tweak_norms(model, quantize, ids())
    assert snapshot(model) == before


def test_a_frozen_config_survives_the_undo():
    class Frozen(collections.OrderedDict):  # as diffusers' FrozenDict
        def update(self, *args):
            raise TypeError("frozen")

    model = classifier()
    model.config = Frozen(width=WIDTH)
    before = snapshot(model)
    adapt.reestimate(model, rounding(4), blobs()[0]).undo()
    assert model.config == {"width": WIDTH}
    assert snapshot(model) == before


def test_tweaking_finds_the_channels_of_a_block_that_moves_them():
    class AtEachPixel(nn.Sequential):
        def forward(self, x):
            return super().forward(x.movedim(1, -1)).movedim(-1, 1)

    plain = nn.Sequential(nn.LayerNorm(4), nn.Linear(4, 4))
    moving, x = AtEachPixel(*copy.deepcopy(plain)), torch.randn(2, 4, 3, 5)
    for model, data in ((plain, x.movedim(1, -1)), (moving, x)):
        adapt.tweak_norms(model, rounding(2), [data, data[:0], data], lr=0.01)
    assert_near(moving[0].weight, plain[0].weight, 1e-5)


def test_tweaking_a_channels_last_groupnorm_equals_a_contiguous_one():
    first = nn.Sequential(nn.GroupNorm(2, 4), nn.Conv2d(4, 4, 1))
    second, x = copy.deepcopy(first), torch.randn(2, 4, 3, 3)
    adapt.tweak_norms(first, rounding(2), x, lr=0.01)
    adapt.tweak_norms(second, rounding(2), x.to(memory_format=torch.channels_last), lr=0.01)
    assert_near(second[0].weight, first[0].weight, 1e-5)
