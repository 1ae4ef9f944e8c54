"""``compare`` on a model from a transformers configuration."""

import json
import re
import sys
from pathlib import Path

import pytest
import torch
import transformers
from support import assert_near, docs_files
from support.lab import LLAMA, SHORT

import normkit
from normkit import NormkitError
from normkit.lab import Comparison, Settings, compare
from normkit.lab.models.architecture import Architecture

GPT2 = {"model_type": "gpt2", "n_embd": 16, "n_layer": 1, "n_head": 2, "n_positions": 8}
QWEN = LLAMA | {"model_type": "qwen3", "num_key_value_heads": 2, "head_dim": 16}


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(
        "normkit.report.plots.lines", lambda *arguments, **options: "<svg/>"
    )  # slow


def architecture(configuration):
    return Architecture(configuration, Settings(model="some/model", context=8), vocabulary=256)


@pytest.mark.parametrize(("configuration", "norm"), [(QWEN, "rmsnorm"), (GPT2, "layernorm")])
def test_under_its_own_norm_it_is_the_stock_model(configuration, norm):
    model = architecture(configuration).build(norm, seed=0).eval()
    config = transformers.AutoConfig.for_model(**configuration, vocab_size=256)
    stock = transformers.AutoModelForCausalLM.from_config(config).eval()
    stock.load_state_dict(model.model.state_dict())
    tokens = torch.randint(256, (2, 8))
    assert_near(model(tokens), stock(tokens).logits)


def test_variants_start_alike_and_each_gets_its_recipe():
    qwen = architecture(QWEN)
    plain, bhyt, dyt, fixnorm = (qwen.build(n, 3) for n in ("srmsnorm", "bhyt", "dyt", "fixnorm"))
    for model in (bhyt, dyt, fixnorm):
        for key, value in plain.state_dict().items():
            assert torch.equal(model.state_dict()[key], value), key
    other = qwen.build("srmsnorm", seed=4)
    assert not torch.equal(other.model.lm_head.weight, plain.model.lm_head.weight)

    block = bhyt.model.model.layers[1]
    assert (block.input_layernorm.lam.item(), block.post_attention_layernorm.lam.item()) == (2, 1)
    assert isinstance(bhyt.model.model.norm, normkit.nn.RMSNorm)
    assert type(block.self_attn.q_norm).__name__ == "Qwen3RMSNorm"  # though as wide as the stream
    assert "replaces 5 norms of some/model. 4 more, such as" in qwen.notice()
    tokens, table = torch.randint(256, (2, 8)), dyt.model.get_input_embeddings()
    assert_near(table(tokens), 4 * table.weight[tokens])
    assert fixnorm(tokens).abs().max() <= 4 * (1 + 1e-5)  # cosines, times sqrt(width)


@pytest.mark.parametrize("kind", ["olmo2", "gemma2"])
def test_a_norm_after_the_mlp_gets_the_mlps_recipe(kind):
    configuration = LLAMA | {"model_type": kind, "num_key_value_heads": 2, "head_dim": 8}
    for block in architecture(configuration).build("bhyt", 0).model.model.layers:
        starts = {name: part.lam.item() for name, part in block.named_children() if "norm" in name}
        assert starts.pop("input_layernorm", 2) == 2
        assert set(starts.values()) == {1}


@pytest.mark.slow
@pytest.mark.signals
def test_a_folder_gives_the_model_and_the_tokenizer():
    docs_files.llama(Path("mine"))
    docs_files.corpus(Path("text.txt"))
    settings = SHORT | {"model": "mine", "tokenizer": "mine", "norms": "dyt", "output": "out"}
    result = compare("text.txt", **settings)
    (run,) = result.runs
    assert sum(result.data["tokens"].values()) == 1500
    assert run["val_loss"] < run["curves"]["train_loss"]["value"][0]
    assert "block/variance" in run["curves"]
    assert "hidden_size 16" in Path("out/report.html").read_text("utf-8")

    Path("mine").rename("moved")
    assert Comparison.load("out").to_dict() == result.to_dict()
    Path("moved").rename("mine")
    changed = result.configuration | {"rms_norm_eps": 0.5}
    Path("mine/config.json").write_text(json.dumps(changed))
    with pytest.raises(NormkitError, match="the model's rms_norm_eps was 1e-06 and is now 0"):
        compare("text.txt", **settings)


@pytest.mark.slow
def test_the_manuals_commands_run_in_one_process(command):
    manual = (Path(__file__).parents[3] / "docs" / "scale.md").read_text("utf-8")
    smaller = "--device cpu --precision float32 --steps 1 --seeds 1 --learning-rates 0.01"
    lines = re.findall(r"normkit (compare .* --model .*)", manual.replace("\\\n", ""))
    assert len(lines) == 2
    for line in lines:
        docs_files.write_named_in(line)
        status, table, _ = command(f"{line} {smaller} --context 8 --batch-size 2")
        assert (status, "Each variant replaces 3 norms" in table) == (0, True)


@pytest.mark.slow
def test_the_default_rates_fall_with_the_width():
    Path("wide.json").write_text(json.dumps(GPT2 | {"n_embd": 128, "n_inner": 8}), "utf-16")
    settings = SHORT | {"steps": 1, "learning_rates": ()}
    variant = compare(model="wide.json", norms="dyt", **settings).variants["dyt"]
    assert variant["learning_rates"] == [0.001, 0.003, 0.01]


OWN_CODE = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
BERT = {key: LLAMA[key] for key in LLAMA if key != "rms_norm_eps"} | {"model_type": "bert"}


@pytest.mark.parametrize(
    ("configuration", "settings", "message"),
    [
        (LLAMA, {"blocks": 4}, "decides its blocks"),
        (LLAMA, {"placements": "peri"}, "decides its placements"),
        (LLAMA, {"image_size": 8}, "has no image_size"),
        (LLAMA, {"norms": "batchnorm"}, "needs a token norm"),
        (GPT2, {"context": 9}, "has 8 positions"),
        (GPT2 | {"n_head": 3}, {}, "Cannot build the model"),
        (LLAMA | {"hidden_size": 1 << 20}, {}, "GiB"),
        (BERT | {"initializer_range": 0.5}, {}, "a causal architecture"),
        (BERT, {}, "a causal architecture"),
        ({"model_type": "t5"}, {}, "no decoder-only language model"),
        ({"model_type": "own", "auto_map": OWN_CODE}, {}, "own code is never run"),
        ([], {}, 'lacks a "model_type"'),
        (LLAMA, {"model": "gpt2"}, "openai-community/gpt2"),
        (LLAMA, {"model": "./absent"}, "does not exist"),
        (LLAMA, {"tokenizer": "."}, "Cannot load the tokenizer"),
        (LLAMA, {"tokenizer": 5}, "save_pretrained"),
        (LLAMA, {"model": "vit", "context": 64, "tokenizer": "."}, "vit has no tokenizer"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_makes_no_sense_is_refused_and_nothing_is_written(configuration, settings, message):
    Path("config.json").write_text(json.dumps(configuration))
    Path("own.py").write_text("open('ran', 'w')")
    with pytest.raises(NormkitError, match=message):
        compare(output="new/out", **SHORT | {"model": "config.json"} | settings)
    assert {path.name for path in Path().iterdir()} == {"config.json", "own.py"}


@pytest.mark.parametrize("setting", ["model", "tokenizer"])
def test_a_missing_extra_is_named(setting, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(NormkitError, match=r"needs transformers.*hf"):
        compare(**{setting: "some/name"})
