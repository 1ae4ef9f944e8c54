"""Placements, blocks and possible rewrites, read off the data flow."""

import copy
from collections import Counter

import pytest
import tiny_models
import torch
from support.diagnostics import WIDTH, Transformer, column, diagnose, ids, padded
from support.rewrite import Wired, ready
from torch import nn

import normkit
from normkit._hf import example_for
from normkit.errors import InputError


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "in_a_block"),
    [
        ({"placement": "pre"}, ["pre", "pre"]),
        ({"placement": "post"}, ["post", "post"]),
        ({"placement": "peri"}, ["pre", "peri", "pre", "peri"]),
        ({"placement": "parallel"}, ["pre", "pre"]),
        ({"qk_norm": True}, ["pre", "qk", "qk", "pre"]),
        ({"qk_norm": True, "fused": False}, ["pre", "qk", "qk", "pre"]),
    ],
)
def test_placements(options, in_a_block):
    diagnosis = diagnose(Transformer(**options), ids())
    final = [] if "post" in in_a_block else ["final"]
    assert column(diagnosis.norms, "placement") == 2 * in_a_block + final
    blocks = [index for index in (0, 1) for _ in in_a_block] + [None] * len(final)
    assert column(diagnosis.norms, "block") == blocks
    assert column(diagnosis.blocks, "name") == ["blocks.0", "blocks.1"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "placements"),
    [
        ("gpt2", {"pre": 6, "final": 1}),
        ("bert", {"entry": 1, "post": 6, "plain": 1}),
        ("gemma2", {"pre": 6, "peri": 6, "final": 1}),
    ],
)
def test_transformers(name, placements):
    model = tiny_models.build(name)
    diagnosis = diagnose(model, example_for(model, length=20))
    assert Counter(column(diagnosis.norms, "placement")) == placements
    assert column(diagnosis.blocks, "stream") == [0, 0, 0]
    assert diagnosis.findings == []


@pytest.mark.slow
def test_an_encoder_and_its_decoder_have_their_own_padding():
    model, source, target = tiny_models.build("t5"), padded(), padded((2, 10, 5, 5))
    model.config.decoder_start_token_id = 0
    labels = target["input_ids"].masked_fill(target["attention_mask"] == 0, -100)
    diagnosis = diagnose(model, source | {"labels": labels})
    assert Counter(column(diagnosis.norms, "placement")) == {"pre": 15, "final": 2}
    assert column(diagnosis.blocks, "stream") == [0, 0, 0, 1, 1, 1]
    output = model(**source, labels=labels, output_hidden_states=True)
    expected = [
        states[0][batch["attention_mask"].bool()].var(correction=0).item()
        for states, batch in [
            (output.encoder_hidden_states, source),
            (output.decoder_hidden_states, target),
        ]
    ]
    starts = [row["variance"] for row in diagnosis.stream if row["block"] is None]
    assert starts == pytest.approx(expected, rel=1e-5)
    assert min(column(diagnosis.blocks, "gradient_norm")) > 0  # of the model's own loss


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "in_a_block"),
    [
        ({"placement": "deepnorm"}, ["post", "post"]),
        ({"placement": "hybrid"}, ["qk", "qk", "value", "post"]),
        ({"placement": "ngpt"}, []),
        ({"attention": "regla"}, ["pre", "pre"]),  # its recurrence has sums that look residual
    ],
)
def test_the_reference_model(options, in_a_block):
    model = normkit.lab.GPT(None if not in_a_block else "srmsnorm", blocks=2, width=8, **options)
    diagnosis = diagnose(model, ids(2, 150))
    assert [row["placement"] for row in diagnosis.norms if row["block"] == 0] == in_a_block
    assert [row["block"] for row in diagnosis.stream if row["block"] is not None] == [0, 0, 1, 1]
    assert "idle_blocks" not in [finding.kind for finding in diagnosis.findings]


def test_a_resnet_block_with_a_projected_skip():
    def convolved(inputs):
        return nn.Sequential(nn.Conv2d(inputs, 6, 1), nn.BatchNorm2d(6))

    model = Wired(
        lambda m, x: (m.second(m.first(x).relu()) + m.skip(x)).relu(),
        first=convolved(3),
        second=convolved(6),
        skip=convolved(3),
    )
    norms = diagnose(model, torch.randn(2, 3, 5, 5)).norms
    assert column(norms, "placement") == ["inner", "branch_end", "shortcut"]
    assert column(norms, "foldable") == [True] * 3  # for eval, though the model is in training


def test_foldable_and_convertible_are_what_the_rewrites_then_do():
    model, example = ready(Transformer(qk_norm=True)), ids(5, 40)
    norms = diagnose(model, example).norms
    for key, rewrite in (("foldable", normkit.fold), ("convertible", normkit.to_rmsnorm)):
        changes = rewrite(copy.deepcopy(model), example)
        assert {row["name"] for row in norms if row[key]} == set(changes.changed)
        reasons = {row["name"]: row[f"why_not_{key}"] for row in norms if not row[key]}
        assert reasons == changes.skipped
    assert set(column(norms, "foldable")) == {True, False}


def test_a_path_that_only_the_whole_batch_takes():
    model = Wired(
        lambda m, x: x + m.head(m.norm(x)) if len(x) > 2 else x,
        norm=nn.LayerNorm(4),
        head=nn.Linear(4, 4),
    )
    assert column(diagnose(ready(model), torch.randn(9, 4)).norms, "foldable") == [True]


def test_functional_shared_and_unused_norms():
    def wiring(m, x):
        x = x + m.layer(nn.functional.layer_norm(x, (WIDTH,), eps=1e-3))
        return m.shared(m.layer(m.shared(x)))

    parts = {name: nn.LayerNorm(WIDTH) for name in ("shared", "idle")}
    model = Wired(wiring, layer=nn.Linear(WIDTH, WIDTH), **parts)
    norms = diagnose(model, torch.randn(2, 5, WIDTH)).norms
    assert [(row["name"], row["call"], row["placement"]) for row in norms] == [
        ("layer_norm()", 0, "pre"),
        ("shared", 0, "final"),
        ("shared", 1, "plain"),
        ("idle", None, "unused"),
    ]
    assert norms[0]["eps"] == 1e-3


@pytest.mark.slow
def test_a_residual_network_without_norms_is_measured_and_told_so():
    model = Transformer(norm=nn.Identity)
    diagnosis = diagnose(model, ids())
    assert len(diagnosis.stream) == 4
    assert "has no norm layers" in repr(diagnosis)
    assert "has no norm layers" in diagnosis._repr_html_()


def test_every_part_of_a_split_tensor_is_measured():
    x = torch.randn(6, 4) * torch.arange(1, 7)[:, None]
    diagnosis = diagnose(nn.Sequential(nn.LayerNorm(4)), x.split(2))
    assert diagnosis.batches == 3
    assert diagnosis.norms[0]["variance"] == pytest.approx(x.var(correction=0).item())


@pytest.mark.parametrize(
    ("model", "example", "options", "cause"),
    [
        (nn.Linear(4, 4), torch.ones(2, 4), {}, "Linear has no norm layers"),
        (Wired(lambda m, x: -x, norm=nn.LayerNorm(4)), torch.ones(2, 4), {}, "calls none of"),
        ("gpt2", torch.ones(2, 4), {}, "must be a torch.nn.Module"),
        (nn.LayerNorm(4), None, {}, "The example is None"),
        (nn.LayerNorm(4), ["some text"], {}, "The example is a str"),
        (nn.LayerNorm(4), [], {}, "holds no batch"),
        (nn.LayerNorm(4), torch.ones(0, 4), {}, "is empty"),
        (nn.LayerNorm(4), torch.ones(2, 5), {}, "fails on the example"),
        (nn.LayerNorm(4), [torch.ones(2, 4), torch.ones(2, 5)], {}, "fails on batch 2"),
        (nn.LayerNorm(4), torch.ones(2, 4), {"loss": "mse"}, "loss must be a function"),
        (nn.LayerNorm(4), torch.ones(2, 4), {"loss": lambda y, batch: y}, "one number"),
        (Transformer(), padded((0, 0)), {}, "leaves no token"),
    ],
)
def test_bad_input(model, example, options, cause):
    with pytest.raises(normkit.NormkitError, match=cause):
        diagnose(model, example, **options)


def test_batches_on_different_paths_are_not_mixed_up():
    def wiring(m, x):
        for _ in range(len(x)):
            x = x + m.layer(m.norm(x))
        return x

    model = Wired(wiring, norm=nn.LayerNorm(4), layer=nn.Linear(4, 4))
    with pytest.raises(InputError, match="Batch 2 takes another path"):
        diagnose(model, [torch.randn(2, 4), torch.randn(3, 4)])
