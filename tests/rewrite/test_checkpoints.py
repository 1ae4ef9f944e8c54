"""Every rewrite, crossed with every way to save and load: the same function, or an error."""

import copy
import functools
import io
import json
import pickle
import warnings
from pathlib import Path

import pytest
import safetensors.torch
import torch
import transformers
from support import assert_near
from support.rewrite import PreLN, ids, ready, snapshot
from torch import nn

import normkit
from normkit import NormkitError
from normkit._hf import example_for
from normkit.attention import register_with_transformers
from normkit.rewrite import add_branch_norms, scale_by_depth

pytestmark = pytest.mark.slow

FORMATS = Path(__file__).parents[1] / "formats"


def first_norm(model):
    return normkit.find(model)[0].name


def block_of(model):
    return model.get_submodule(first_norm(model).rpartition(".")[0])


REWRITES = {
    "accelerate": normkit.accelerate,
    "fold": normkit.fold,
    "fold into the head": functools.partial(normkit.fold, keep_features=False),
    "to_rmsnorm": normkit.to_rmsnorm,
    "training form": functools.partial(normkit.to_rmsnorm, form="training"),
    "compressed": functools.partial(normkit.to_rmsnorm, form="compressed"),
    "rmsnorm": lambda model, x: normkit.swap(model, "rmsnorm", x),  # with the same keys
    "gatednorm": lambda model, x: normkit.swap(model, "gatednorm", x, rank=2),  # with random ones
    "evonorm": lambda model, x: normkit.swap(model, "evonorm_s0", x),
    "a part": lambda model, x: normkit.swap(block_of(model), "dyt"),
    "depth": lambda model, x: scale_by_depth(model, x, where="*.ln_[12]"),
    "branch norms": lambda model, x: add_branch_norms(model, x, where="*.mlp"),
    "attention": lambda model, x: model.set_attn_implementation(
        register_with_transformers("nala", power=2)
    ),
}
CASES = [
    *(("gpt2", name) for name in ("accelerate", "fold", "to_rmsnorm", "training form", "rmsnorm")),
    *(("gpt2", name) for name in ("a part", "depth")),
    *(("llama", name) for name in ("fold", "gatednorm", "branch norms", "attention")),
    *(("gpt_neox", name) for name in ("fold into the head", "compressed")),
    *(("vit", name) for name in ("to_rmsnorm", "rmsnorm")),
    *(("resnet", name) for name in ("fold", "evonorm")),
    ("mixtral", "gatednorm"),
]
every_case = pytest.mark.parametrize("case", CASES, ids=" ".join)
with_records = pytest.mark.parametrize(  # a state dict cannot hold a setting of the configuration
    "case", [case for case in CASES if case[1] != "attention"], ids=" ".join
)


@functools.cache
def built(architecture):
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    text = sizes | {"vocab_size": 40, "bos_token_id": 1, "eos_token_id": 2}
    llama = text | {"intermediate_size": 24, "num_key_value_heads": 2}
    settings = {
        "gpt2": text | {"resid_pdrop": 0, "embd_pdrop": 0, "n_positions": 16},
        "gpt_neox": text | {"intermediate_size": 24},
        "llama": llama,
        "mixtral": llama | {"num_local_experts": 2},
        "vit": sizes | {"intermediate_size": 24, "image_size": 16, "patch_size": 8},
        "resnet": {"embedding_size": 8, "hidden_sizes": [16], "depths": [1], "image_size": 16},
    }[architecture]
    head = "ImageClassification" if "image_size" in settings else "CausalLM"
    config = transformers.AutoConfig.for_model(architecture, **settings)
    torch.manual_seed(0)
    return ready(getattr(transformers, f"AutoModelFor{head}").from_config(config))


@functools.cache
def example(architecture, seed=0):
    return example_for(built(architecture), seed, length=6)


def original(case):
    return copy.deepcopy(built(case[0]))


def rewritten(case, model=None):
    model = original(case) if model is None else model
    changes = REWRITES[case[1]](model, example(case[0]))
    assert changes is None or changes.changed
    return model


def trained(model):
    """Move the weights as training would, which also uncentres them."""
    with torch.no_grad():
        for parameter in filter(lambda p: p.requires_grad, model.parameters()):
            parameter.add_(0.02 * torch.randn_like(parameter))
    return model.eval()


def logits(model, case):
    with torch.no_grad():
        return model.eval()(**example(case[0], seed=1)).logits


def assert_same(loaded, model, case):
    assert_near(logits(loaded, case), logits(model, case), 1e-5)


def needs_no_recipe(case):
    return case[1] == "accelerate" or case in (("gpt2", "fold"), ("llama", "fold"))


def through_torch_save(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@every_case
def test_save_and_load(case, tmp_path):
    normkit.save(model := trained(rewritten(case)), tmp_path)
    assert_same(normkit.load(tmp_path), model, case)
    assert_same(normkit.load(tmp_path, original(case)), model, case)


@every_case
def test_save_pretrained(case, tmp_path):
    model = trained(copy.deepcopy(rewritten(case)))
    model.save_pretrained(tmp_path / "first", max_shard_size="8KB")
    if needs_no_recipe(case):
        assert not (tmp_path / "first" / "normkit.json").exists()
        assert_same(type(model).from_pretrained(tmp_path / "first"), model, case)
        return
    for loader in type(model), transformers.AutoModel:
        with pytest.raises(ValueError, match=r"normkit\.load"):
            loader.from_pretrained(tmp_path / "first", attn_implementation="eager")
    normkit.load(tmp_path / "first").save_pretrained(tmp_path / "second")
    assert_same(normkit.load(tmp_path / "second"), model, case)
    assert_same(normkit.load(tmp_path / "first", original(case)), model, case)


@with_records
def test_state_dict(case):
    model = trained(rewritten(case))
    state = through_torch_save(model.state_dict())
    (resumed := rewritten(case)).load_state_dict(state)
    assert_same(resumed, model, case)
    assert_same(normkit.load(state, original(case)), model, case)
    if needs_no_recipe(case):
        (stock := original(case)).load_state_dict(state)
        assert_same(stock, model, case)
    else:
        with pytest.raises(RuntimeError, match="normkit_edits"):
            original(case).load_state_dict(state)


@with_records
@pytest.mark.parametrize("strict", [True, False])
def test_the_original_checkpoint_in_a_rewritten_model(case, strict):
    """It gives what loading before the rewrite would have, or an error."""
    model, state = rewritten(case), original(case).state_dict()
    expected, before = copy.deepcopy(model), snapshot(model)
    try:
        model.load_state_dict(state, strict=strict)
    except NormkitError:
        assert snapshot(model) == before
    except RuntimeError as error:
        assert strict or "size mismatch" in str(error)  # noqa: PT017 (either outcome is right)
    else:
        assert_same(model, expected, case)


def trainer_of(model, case, folder):
    row = {name: value[0] for name, value in example(case[0]).items()}
    row["labels"] = row.get("input_ids", torch.tensor(1))
    arguments = transformers.TrainingArguments(
        folder,
        max_steps=2,
        save_steps=1,
        learning_rate=1e-2,
        per_device_train_batch_size=2,
        remove_unused_columns=False,
        disable_tqdm=True,
        use_cpu=True,
    )
    return transformers.Trainer(model, arguments, train_dataset=[row] * 4)


def with_adapter(model, case, **options):
    import peft

    targets = {"gpt2": ["c_attn"], "resnet": ["convolution"]}.get(case[0], "all-linear")
    targets = ["q_proj", "o_proj"] if case[0] in ("llama", "mixtral") else targets
    with warnings.catch_warnings(action="ignore"):  # of GPT-2's transposed weights
        return peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=targets, **options))


@every_case
@pytest.mark.parametrize("adapter", [False, True], ids=["whole", "adapter"])
def test_trainer_resumes(case, adapter, tmp_path):
    def start(seed):
        torch.manual_seed(seed)  # of the layers that the rewrite adds
        return with_adapter(rewritten(case), case) if adapter else rewritten(case)

    model, resumed = start(0), start(1)
    trainer_of(model, case, tmp_path / "first").train()
    trainer_of(resumed, case, tmp_path / "second").train(str(tmp_path / "first" / "checkpoint-1"))
    assert_same(resumed, model, case)
    if not needs_no_recipe(case):
        loaded = normkit.load(tmp_path / "first" / "checkpoint-2", original(case))
        assert_same(loaded, model, case)


@every_case
def test_an_adapter(case, tmp_path):
    import peft

    original(case).save_pretrained(tmp_path / "base")
    base = type(built(case[0])).from_pretrained(tmp_path / "base")
    model = trained(with_adapter(rewritten(case, base), case))
    model.save_pretrained(folder := tmp_path / "adapter")
    assert_same(peft.PeftModel.from_pretrained(rewritten(case), folder), model, case)
    if case[1] == "accelerate":
        assert_same(peft.PeftModel.from_pretrained(original(case), folder), model, case)
        return
    with pytest.raises(RuntimeError, match="size mismatch"):
        peft.PeftModel.from_pretrained(original(case), folder)
    if case[1] in ("rmsnorm", "gatednorm"):
        normkit.swap(other := original(case), "dyt")
        with pytest.raises(NormkitError, match="another rewrite"):
            peft.PeftModel.from_pretrained(other, folder)
    normkit.load(folder).save_pretrained(tmp_path / "again")
    assert_same(normkit.load(tmp_path / "again", original(case)), model, case)


@pytest.mark.parametrize("swap_first", [True, False])
def test_an_adapter_with_its_own_copies_of_swapped_norms(swap_first, tmp_path):
    case = "llama", "gatednorm"
    model = rewritten(case) if swap_first else original(case)
    model = with_adapter(model, case, modules_to_save=["input_layernorm"])
    if not swap_first:
        normkit.swap(model, "gatednorm", rank=2)
    trained(model).save_pretrained(tmp_path)
    assert_same(normkit.load(tmp_path, original(case)), model, case)


def test_an_adapter_that_transformers_itself_added(tmp_path):
    import peft

    case = "llama", "gatednorm"
    original(case).save_pretrained(tmp_path / "base")
    model = rewritten(case, type(built("llama")).from_pretrained(tmp_path / "base"))
    model.add_adapter(peft.LoraConfig(r=2, target_modules=["q_proj"]))
    trained(model.requires_grad_(False).model.norm.requires_grad_())
    model.save_pretrained(folder := tmp_path / "adapter")
    (resumed := rewritten(case)).load_adapter(str(folder))
    assert_same(resumed, model, case)
    assert_same(normkit.load(folder), model, case)
    with pytest.raises((OSError, ValueError), match=r"normkit\.load"):
        type(model).from_pretrained(folder)


@pytest.mark.parametrize("case", [("gpt2", "to_rmsnorm"), ("resnet", "fold")], ids=" ".join)
@pytest.mark.filterwarnings("ignore")
def test_lightning(case, tmp_path):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self, rewrite=False):
            super().__init__()
            self.model = rewritten(case) if rewrite else original(case)

        def training_step(self, batch):
            return self.model(**batch).logits.square().mean()

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), 1e-2)

    def fit(steps, checkpoint=None):
        quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
        trainer = lightning.Trainer(max_epochs=steps, accelerator="cpu", **quiet)
        batches = torch.utils.data.DataLoader([example(case[0])], batch_size=None)
        trainer.fit(module := Module(True), batches, ckpt_path=checkpoint)
        trainer.save_checkpoint(tmp_path / f"{steps}.ckpt")
        return module.model

    fit(1)
    model, file = fit(2), tmp_path / "2.ckpt"
    assert_same(fit(2, tmp_path / "1.ckpt"), model, case)
    assert_same(Module.load_from_checkpoint(file, rewrite=True).model, model, case)
    with pytest.raises(RuntimeError, match="normkit_edits"):
        Module.load_from_checkpoint(file)
    with pytest.raises(NormkitError, match=r"normkit\.load\(torch\.load"):
        normkit.load(file, Module())
    assert_same(normkit.load(torch.load(file), Module()).model, model, case)


def test_other_libraries_save_pretrained(tmp_path):
    import diffusers
    from huggingface_hub import PyTorchModelHubMixin

    class OnTheHub(PreLN, PyTorchModelHubMixin):
        def __init__(self):
            super().__init__(tied=True)

    def autoencoder():
        return diffusers.AutoencoderKL(block_out_channels=(8,), norm_num_groups=2).eval()

    for build, x, run in [
        (OnTheHub, ids(), lambda model, x: model(x)),
        (autoencoder, torch.randn(1, 3, 8, 8), lambda model, x: model(x).sample),
    ]:
        model, folder = ready(build()), tmp_path / build.__name__
        assert normkit.swap(model, "rmsnorm").changed
        model.save_pretrained(folder)
        with pytest.raises(OSError, match=r"model\.(safetensors|bin)"):
            type(model).from_pretrained(folder)
        assert torch.equal(run(normkit.load(folder, build()), x), run(model, x))


@pytest.mark.parametrize("rewrite", ["fold into the head", "compressed"])
def test_a_vocabulary_that_is_resized_after_the_rewrite(rewrite, tmp_path):
    model = rewritten(case := ("gpt_neox", rewrite))
    model.resize_token_embeddings(50, mean_resizing=False)
    normkit.save(model, tmp_path / "ours")
    model.save_pretrained(tmp_path / "stock")
    for name in "ours", "stock":
        assert_same(normkit.load(tmp_path / name), model, case)


def test_a_parametrized_or_adapted_model_does_not_pass_for_stock(tmp_path):
    case = "resnet", ""
    for number, change in enumerate([normkit.weights.weight_norm, normkit.adapt.alpha_bn]):
        change(model := original(case))
        trained(model).save_pretrained(folder := tmp_path / str(number))
        with pytest.raises(ValueError, match=r"normkit\.load"):
            type(model).from_pretrained(folder)
        change(fresh := original(case))
        assert_same(normkit.load(folder, fresh), model, case)


def test_undo_makes_the_model_stock_again(tmp_path):
    model = original(case := ("gpt2", ""))
    keys = list(model.state_dict())
    normkit.to_rmsnorm(model, example("gpt2")).undo()
    assert list(model.state_dict()) == keys
    model.save_pretrained(tmp_path)
    assert_same(type(model).from_pretrained(tmp_path), model, case)


def test_the_records_disturb_no_other_use_of_a_state_dict():
    import torch.distributed.checkpoint.state_dict as distributed

    model, x = ready(PreLN()), ids()
    normkit.to_rmsnorm(model, x)
    state, expected = model.state_dict(), model(x)
    distributed.set_model_state_dict(model, distributed.get_model_state_dict(model))
    model.load_state_dict({key: 0.3 * value + 0.7 * value for key, value in state.items()})
    for run in (
        lambda x: torch.func.functional_call(model, state, x),
        pickle.loads(pickle.dumps(model)),
        torch.export.export(model, (x,)).module(),
    ):
        assert_near(run(x), expected, 1e-5)


def test_another_methods_weights_do_not_load():
    first, second = PreLN(), PreLN()
    normkit.swap(first, "rmsnorm")
    normkit.swap(second, "layernorm")
    with pytest.raises(RuntimeError, match="normkit_edits"):
        second.load_state_dict(first.state_dict())


@pytest.mark.parametrize("scaled", [False, True])
def test_a_fine_tuned_original_is_told_from_a_fine_tuned_conversion(scaled, tmp_path):
    torch.manual_seed(0)
    model = ready(PreLN(scaled=scaled))
    tuned = trained(copy.deepcopy(model)).state_dict()
    normkit.to_rmsnorm(model, ids())
    normkit.save(trained(model), tmp_path)
    for converted in model, normkit.load(tmp_path, PreLN(scaled=scaled)):
        with pytest.raises(NormkitError, match="Load them first"):
            converted.load_state_dict(tuned)
        converted.load_state_dict({key: model.state_dict()[key] for key in tuned})
    unrelated = PreLN()
    normkit.to_rmsnorm(unrelated, ids())
    with pytest.warns(UserWarning, match="not centred"):
        unrelated.load_state_dict(PreLN().state_dict())


@pytest.mark.parametrize(
    ("name", "rewrite"),
    [
        ("to_rmsnorm", normkit.to_rmsnorm),
        ("to_rmsnorm trained", normkit.to_rmsnorm),
        ("training form", REWRITES["training form"]),
        ("dyt", lambda model, x: normkit.swap(model, "dyt")),
        ("fold", normkit.fold),
    ],
)
@pytest.mark.parametrize("seed", [0, 1], ids=["its own original", "a fresh model"])
def test_a_state_dict_from_release_0_1_0_loads(name, rewrite, seed):
    stored = safetensors.torch.load_file(FORMATS / "state-dicts-0.1.0.safetensors")
    state = {k.partition("/")[2]: v for k, v in stored.items() if k.startswith(f"{name}/")}
    torch.manual_seed(seed)
    model, x = ready(PreLN(bias=False)), torch.tensor([[3, 1, 4, 1, 5, 9, 26]])
    del model.blocks[1:]
    rewrite(model, x)
    with warnings.catch_warnings(action="ignore" if "trained" in name else "error"):
        model.load_state_dict(state)
    assert_near(model(x), stored[f"{name}:logits"], 1e-5)


def test_the_manifest_has_a_checksum_of_its_own(tmp_path):
    model = nn.Sequential(nn.Sequential(nn.LayerNorm(4)), nn.Sequential(nn.LayerNorm(4)))
    scale_by_depth(scaled := copy.deepcopy(model), where="*.0")
    normkit.save(scaled, tmp_path)
    manifest = json.loads((tmp_path / "normkit.json").read_text())
    (tmp_path / "normkit.json").write_text(json.dumps(manifest | {"recipe": []}))
    with pytest.raises(NormkitError, match="checksum"):
        normkit.load(tmp_path, model)
