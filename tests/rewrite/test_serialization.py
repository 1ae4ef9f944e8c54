"""``save``, ``load`` and ``normkit convert``."""

import json
import shutil
from pathlib import Path

import pytest
import tiny_models
import tokenizers
import torch
import transformers
from support import assert_near
from support.rewrite import PreLN, ids, ready, snapshot
from torch import nn

import normkit
from normkit import NormkitError
from normkit._hf import example_for
from normkit.cli.task import load_task

SAMPLE = Path(__file__).parents[1] / "formats" / "model-v1"


@pytest.fixture
def checkpoint(tmp_path):
    """A stock GPT-2 folder with a tokenizer."""
    model = tiny_models.build("gpt2")
    model.save_pretrained(tmp_path / "stock")
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0, "norm": 7}, unk_token="?"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(tmp_path / "stock")
    return tmp_path / "stock"


@pytest.mark.slow
@pytest.mark.parametrize(
    "rewrite",
    [
        lambda model, x: normkit.accelerate(model, x),
        lambda model, x: normkit.swap(model.blocks[1], "gatednorm", rank=3),
        lambda model, x: (normkit.swap(model, "batchnorm"), normkit.fold(model, x)),
        lambda model, x: (normkit.to_rmsnorm(model, x), normkit.fold(model, x)),
        lambda model, x: normkit.to_rmsnorm(model, x, form="training"),
        lambda model, x: normkit.to_rmsnorm(model, x, form="compressed"),
    ],
)
def test_any_model_is_restored_into_its_architecture(rewrite, tmp_path):
    model, example = ready(PreLN(bias=False)), ids()
    rewrite(model, example)
    normkit.save(model, tmp_path / "saved")
    fresh = PreLN(bias=False).eval()
    for _ in range(2):  # loading into a model that has the recipe already is fine
        assert normkit.load(tmp_path / "saved", fresh) is fresh
        assert torch.equal(fresh(example), model(example))
    with pytest.raises(NormkitError, match=r"normkit\.load\(folder, model\)"):
        normkit.load(tmp_path / "saved")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "rewrite", "dtype"),
    [
        ("gpt2", normkit.to_rmsnorm, torch.float32),
        ("resnet", normkit.fold, torch.float32),
        ("llama", normkit.accelerate, torch.bfloat16),
        ("mixtral", normkit.fold, torch.float32),
        ("t5", lambda model, x: normkit.swap(model, "dyt"), torch.float32),
        ("gpt2", lambda model, x: normkit.swap(model, "seednorm"), torch.bfloat16),
    ],
)
def test_a_transformers_model_is_rebuilt_alone_and_a_stock_loader_fails(
    name, rewrite, dtype, tmp_path
):
    model = tiny_models.build(name).to(dtype)
    example = example_for(model, length=6)
    assert rewrite(model, example).changed
    normkit.save(model, tmp_path)
    loaded = normkit.load(tmp_path)
    assert torch.equal(loaded(**example).logits, model(**example).logits)
    assert len(list(loaded.parameters())) == len(list(model.parameters()))  # ties are kept
    with pytest.raises(OSError, match="no file named"):
        type(model).from_pretrained(tmp_path)


@pytest.mark.slow
def test_a_head_that_only_the_configuration_ties_stays_apart(tmp_path):
    model = tiny_models.build("t5")  # Flan-T5's checkpoints are like this
    model.lm_head.weight = nn.Parameter(torch.randn_like(model.shared.weight))
    with pytest.raises(NormkitError, match="needs decoder_input_ids"):
        normkit.fold(model, ids())
    example = {"input_ids": ids(), "decoder_input_ids": ids()}
    assert "decoder.final_layer_norm" in normkit.fold(model, example, keep_features=False).changed
    normkit.save(model, tmp_path)
    loaded = normkit.load(tmp_path)
    assert torch.equal(loaded(**example).logits, model(**example).logits)
    assert loaded.decoder.embed_tokens.weight is loaded.shared.weight


@pytest.mark.slow
@pytest.mark.parametrize(
    ("lacking", "status"), [("embeddings.mask_token", 0), ("embeddings.cls_token", 1)]
)
def test_a_checkpoint_may_lack_only_what_eval_never_reads(command, tmp_path, lacking, status):
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 28}
    model = transformers.Dinov2Model(transformers.Dinov2Config(**sizes))
    state = {name: tensor for name, tensor in model.state_dict().items() if name != lacking}
    model.save_pretrained(tmp_path / "stock", state_dict=state)
    found, _, message = command("convert stock --accelerate -o out")
    assert (found, "would be left random" in message) == (status, status == 1)


@pytest.mark.parametrize("rewrite", [normkit.accelerate, normkit.fold])
def test_stock_saving_still_works_where_no_layer_changed(rewrite, tmp_path):
    model, example = tiny_models.build("llama"), ids()
    assert "normkit.save" not in str(rewrite(model, example))
    model.save_pretrained(tmp_path)
    assert_near(type(model).from_pretrained(tmp_path)(example).logits, model(example).logits)


@pytest.mark.parametrize("wrap", [nn.DataParallel, torch.compile])
def test_a_wrapper_is_no_part_of_what_is_saved_or_loaded(wrap, tmp_path):
    model, plain, inner = ready(PreLN()), PreLN().eval(), PreLN().eval()
    normkit.swap(model, "dyt")
    normkit.save(wrap(model), tmp_path)
    normkit.load(tmp_path, plain)
    assert normkit.load(tmp_path, wrapped := wrap(inner)) is wrapped
    tokens = ids()
    assert all(torch.equal(loaded.cpu()(tokens), model.cpu()(tokens)) for loaded in (plain, inner))


def test_swapped_arguments_are_explained(tmp_path):
    with pytest.raises(NormkitError, match=r"must be a torch\.nn\.Module"):
        normkit.save(tmp_path, PreLN())


def test_a_layer_put_in_by_hand_is_not_silently_lost(tmp_path):
    model = nn.Sequential(normkit.nn.RMSNorm(4, bias=True))
    normkit.save(model, tmp_path)
    with pytest.raises(NormkitError, match="put in by hand"):
        normkit.load(tmp_path, nn.Sequential(nn.LayerNorm(4)))


@pytest.mark.parametrize("version", [1, 2])
def test_every_format_version_opens_whole(version):
    model = normkit.load(SAMPLE.with_name(f"model-v{version}"), PreLN(bias=False).eval())
    expected = json.loads((SAMPLE.parent / "model-v1-output.json").read_text())
    assert_near(model(torch.tensor(expected["ids"])), torch.tensor(expected["logits"]), 1e-5)


def rewrite_file(name, change):
    return lambda folder: (folder / name).write_bytes(change((folder / name).read_bytes()))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (rewrite_file("normkit.safetensors", lambda data: data[:-9]), "damaged"),
        (rewrite_file("normkit.safetensors", lambda data: data[:-1] + b"!"), "checksum"),
        (rewrite_file("normkit.json", lambda data: data[:99]), "damaged"),
        (
            rewrite_file("normkit.json", lambda d: d.replace(b'version": 1', b'version": 9')),
            "Upgrade",
        ),
        (rewrite_file("normkit.json", lambda d: d.replace(b'"centre"', b'"os.system"')), "damaged"),
        (
            rewrite_file("normkit.json", lambda d: d.replace(b'"rmsnorm"', b'"mine"')),
            "method 'mine'",
        ),
        (lambda folder: (folder / "normkit.safetensors").unlink(), "Cannot read"),
        (shutil.rmtree, "does not exist"),
    ],
)
def test_a_damaged_or_newer_folder_leaves_the_model_alone(damage, message, tmp_path):
    damage(shutil.copytree(SAMPLE, tmp_path / "saved"))
    model = PreLN(bias=False)
    before = snapshot(model)
    with pytest.raises(NormkitError, match=message):
        normkit.load(tmp_path / "saved", model)
    assert snapshot(model) == before


@pytest.mark.parametrize("options", [{"scaled": True}, {"tied": True}], ids=str)
def test_another_architecture_is_left_alone(options):
    model = PreLN(bias=False, **options)
    before = snapshot(model)
    with pytest.raises(NormkitError, match="does not fit"):
        normkit.load(SAMPLE, model)
    assert snapshot(model) == before


def test_saving_is_whole_or_not_at_all(tmp_path):
    class BrokenTokenizer:
        def save_pretrained(self, folder):
            raise OSError(28, "No space left on device")

    folder, first, second = tmp_path / "saved", ready(PreLN()), ready(PreLN())
    normkit.save(first, folder)
    (folder / "notes.txt").write_text("mine")
    with pytest.raises(NormkitError, match="not empty"):
        normkit.save(second, folder)
    with pytest.raises(NormkitError, match="No space"):
        normkit.save(second, folder, overwrite=True, tokenizer=BrokenTokenizer())
    assert torch.equal(normkit.load(folder, PreLN()).head.weight, first.head.weight)
    normkit.save(second, folder, overwrite=True)
    assert torch.equal(normkit.load(folder, PreLN()).head.weight, second.head.weight)
    assert (folder / "notes.txt").read_text() == "mine"
    assert list(tmp_path.iterdir()) == [folder]


def test_a_tokenizer_is_saved_whatever_its_files_are_called(checkpoint, tmp_path):
    templates = {"default": "{{ 1 }}", "tools": "{{ 2 }}"}
    tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint, chat_template=templates)
    tokenizer.add_tokens(["layer", "batch", "group"])
    tokenizer.save_pretrained(checkpoint)
    for name in "spm.model", "preprocessor_config.json", "notes.txt":
        (checkpoint / name).write_text("{}")
    normkit.save(transformers.GPT2LMHeadModel.from_pretrained(checkpoint), out := tmp_path / "out")
    saved = transformers.AutoTokenizer.from_pretrained(out)
    assert (saved.get_vocab(), saved.chat_template) == (tokenizer.get_vocab(), templates)
    names = {path.name for path in out.iterdir()}
    assert {"spm.model", "preprocessor_config.json", "notes.txt"} - names == {"notes.txt"}


@pytest.mark.slow
def test_convert_takes_a_task(command, tmp_path):
    (tmp_path / "to_convert.py").write_text(
        "import normkit, torch\n"
        "from support.rewrite import PreLN, ids, ready\n"
        "data = [[ids(), ids()] for _ in range(3)]\n"
        "task = normkit.Task(model=lambda: ready(PreLN()), train=data, validation=data,\n"
        "    inputs=lambda batch: batch[0], loss=lambda output, batch: output.mean())\n"
    )
    status, printed, _ = command("convert --task to_convert.py:task --to-rmsnorm --fold -o out")
    assert (status, "normkit.load('out', task.build())" in printed) == (0, True)
    task, x = load_task("to_convert.py"), ids()
    loaded = normkit.load(tmp_path / "out", task.build())
    assert {site.kind for site in normkit.find(loaded)} == {"rmsnorm"}
    assert_near(loaded(x), task.build(seed=0)(x), 1e-5)
    for arguments in "", "stock --task to_convert.py":
        assert "either a model" in command(f"convert {arguments} --fold -o other")[2]


@pytest.mark.slow
def test_convert(command, checkpoint, tmp_path):
    original, example = transformers.GPT2LMHeadModel.from_pretrained(checkpoint), ids()
    status, printed, _ = command("convert stock --to-rmsnorm --fold -o out")
    assert status == 0
    for phrase in ("layernorm to rmsnorm", "tied weights", "Relative error", "ms before"):
        assert phrase in printed
    assert_near(normkit.load(tmp_path / "out")(example).logits, original(example).logits, 1e-5)

    _, printed, progress = command("convert out --swap dyt:alpha_init=0.3 --quiet -o again")
    assert ("needs training" in printed, progress) == (True, "")
    assert {site.kind for site in normkit.find(normkit.load(tmp_path / "again"))} == {"dyt"}
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "again")
    assert tokenizer("norm").input_ids == [7]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("stock -o out", "Nothing to do"),
        ("stock --swap dyy -o out", "Did you mean 'dyt'"),
        ("stock --fold -o stock", "is the input"),
        ("./missing --fold -o out", "does not exist"),
        ("empty --fold -o out", "Cannot load the model"),
        ("remote --fold -o out", "--trust-remote-code"),
        ("pickled --fold -o out", "safetensors"),
        ("empty --fold -o stock --overwrite", "another model's"),
    ],
)
def test_convert_refuses_with_one_message(command, checkpoint, tmp_path, arguments, cause):
    for name in ("empty", "remote", "pickled"):
        (tmp_path / name).mkdir()
    remote = {"model_type": "mine", "auto_map": {"AutoConfig": "code.Config"}}
    (tmp_path / "remote" / "config.json").write_text(json.dumps(remote))
    (tmp_path / "remote" / "code.py").write_text("open('ran', 'w')")
    shutil.copy(checkpoint / "config.json", tmp_path / "pickled")
    torch.save({}, tmp_path / "pickled" / "pytorch_model.bin")
    before = sorted(tmp_path.rglob("*"))
    status, _, message = command(f"convert {arguments}")
    assert status == 1
    assert cause in message.splitlines()[-1]
    assert sorted(tmp_path.rglob("*")) == before
