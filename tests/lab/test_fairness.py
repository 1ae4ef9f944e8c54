"""The model, the data and the statistics that make a comparison fair."""

import itertools

import pytest
import torch
from support import assert_near, for_methods
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

import normkit
from normkit.attention import rotary
from normkit.lab import GPT
from normkit.lab.data.corpus import Corpus
from normkit.lab.train.optimizers import schedule


@pytest.mark.slow
@for_methods("per_token")
def test_shared_weights_start_equal_and_the_model_is_causal(name):
    model, baseline = GPT(name, blocks=2, seed=3), GPT("srmsnorm", blocks=2, seed=3)
    for key, value in baseline.state_dict().items():
        assert torch.equal(model.state_dict()[key], value), key
    tokens = torch.randint(256, (2, 12))
    changed = torch.cat([tokens[:, :7], 255 - tokens[:, 7:]], 1)
    assert_near(model(changed)[:, :7], model(tokens)[:, :7])
    assert not torch.allclose(model(changed)[:, 7:], model(tokens)[:, 7:])


def test_the_seed_alone_decides_the_start():
    first, again, other = (GPT("gatednorm", blocks=1, seed=seed).state_dict() for seed in (1, 1, 2))
    torch.testing.assert_close(first, again, rtol=0, atol=0)
    for key in ("head.weight", "final_norm.up.weight"):
        assert not torch.equal(first[key], other[key])


def test_rotary_positions_match_llama():
    q = torch.randn(2, 9, 3, 8)
    angles = torch.outer(torch.arange(9.0), 1 / 10000 ** (torch.arange(0, 8, 2) / 8)).repeat(1, 2)
    expected, _ = apply_rotary_pos_emb(q, q, angles.cos()[None], angles.sin()[None], 2)
    assert_near(rotary.rotate(q, rotary.rotary_tables(9, 8, q)), expected)


@pytest.mark.slow
def test_each_method_gets_its_recipe_and_the_user_overrides_it():
    with torch.device("meta"):
        wide = GPT("dyt", width=4096, blocks=1)
    block = wide.blocks[0]
    alphas = [norm.alpha_init for norm in (block.attention.norm, block.mlp.norm, wide.final_norm)]
    assert alphas == [0.8, 0.2, 0.2]
    dyt = GPT("dyt:alpha_init=0.3", width=64)
    assert (dyt.embedding_scale.item(), dyt.final_norm.alpha_init) == (8, 0.3)
    assert dyt.final_norm.bias is None
    assert GPT("rmsnorm").embedding_scale is None
    assert isinstance(GPT("bhyt:kappa=5").final_norm, normkit.nn.RMSNorm)
    cosines = GPT("fixnorm")(torch.randint(256, (2, 9))) / 8
    assert cosines.abs().max() <= 1


def test_the_splits_share_nothing_and_cover_every_file(tmp_path):
    files = [tmp_path / "a.txt", tmp_path / "b.txt"]
    for path, letter in zip(files, "ab", strict=True):
        path.write_text(" ".join(f"{letter}{number:05d}" for number in range(5000)))
    corpus = Corpus(files, context=16)
    words = {
        name: {word for word in bytes(split.tolist()).split() if len(word) == 6}
        for name, split in corpus.splits.items()
    }
    assert all(not one & other for one, other in itertools.combinations(words.values(), 2))
    assert all({word[:1] for word in split} >= {b"a", b"b"} for split in words.values())
    assert [len(split) for split in corpus.splits.values()] == [56_000, 7000, 7000]
    assert corpus.describe()["overlap"] == 0


def test_the_built_in_text_does_not_leak_into_validation():
    assert Corpus([], 64).describe()["overlap"] <= 0.1


def test_the_schedule_warms_up_and_ends_at_a_tenth():
    assert [schedule(step, 100) for step in (1, 10, 55, 100)] == pytest.approx([0.1, 1, 0.55, 0.1])
    assert schedule(1, 1) == 1
