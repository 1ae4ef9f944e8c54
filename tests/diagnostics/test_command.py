"""``normkit diagnose`` and its three outputs, as a user meets them."""

import html.parser
import json
import sys

import pytest
import tokenizers
import torch
import transformers
from PIL import Image
from support.diagnostics import column, diagnose
from torch import nn

from normkit import diagnostics
from normkit.diagnostics.samples import list_images
from normkit.errors import FileError
from normkit.report import terminal
from normkit.report.table import Table
from normkit.tables.images import open_image

WORDS = ["<unknown>", "the", "a", "of", "and", "to", "is"]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    torch.manual_seed(0)
    config = transformers.GPT2Config(n_layer=2, n_embd=16, n_head=2, vocab_size=len(WORDS))
    model = transformers.GPT2LMHeadModel(config)
    model.transformer.wpe.weight.data[0, 5] = 3000
    model.save_pretrained(root / "bare")
    model.save_pretrained(root / "text")
    vocabulary = {word: index for index, word in enumerate(WORDS)}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, WORDS[0]))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(root / "text")

    config = transformers.ViTConfig(
        hidden_size=16, num_hidden_layers=1, num_attention_heads=2, image_size=32
    )
    transformers.ViTModel(config).save_pretrained(root / "vision")
    settings = {"image_processor_type": "ViTImageProcessor", "size": 32}
    (root / "vision" / "preprocessor_config.json").write_text(json.dumps(settings))
    return root


@pytest.mark.slow
def test_a_table_and_a_page_from_the_built_in_text(command, folders, tmp_path):
    status, table, _ = command(f"diagnose {folders}/text -o report.html")
    assert status == 0
    for output in (table, (tmp_path / "report.html").read_text("utf-8")):
        assert "channel 5 of the first token is 3,000" in output
        assert "built-in text" in output


def test_json_from_a_text_file(command, folders, tmp_path):
    (tmp_path / "own.txt").write_text("the a of and to is " * 5, encoding="utf-16")
    options = "--length 8 --batch-size 2 --loss --float32 --json -o new/out.json"
    status, printed, _ = command(f"diagnose {folders}/text --text own.txt {options}")
    stored = json.loads(printed, parse_constant=pytest.fail)
    assert (status, stored) == (0, json.loads((tmp_path / "new/out.json").read_text()))
    assert (stored["format_version"], stored["batches"], stored["notes"]) == (1, 2, [])
    assert min(column(stored["blocks"], "gradient_norm")) > 0
    assert {(row["position"], row["channel"]) for row in stored["massive_activations"]} == {(0, 5)}

    model = transformers.AutoModel.from_pretrained(folders / "text")
    embedded = model.wte.weight[torch.arange(30) % 6 + 1] + model.wpe.weight[torch.arange(30) % 8]
    assert stored["stream"][0]["variance"] == pytest.approx(embedded.var(correction=0).item())


TASK = """
import normkit, torch
from torch import nn

print("Reading the data")
rows = torch.arange(96.0).sin().view(3, 8, 4)
data = [{"features": x, "target": x.sum(1)} for x in rows]
task = normkit.Task(
    model=lambda: nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Linear(8, 1)),
    train=data[:1],
    validation=data[::-1],
    inputs=lambda batch: batch["features"],
    loss=lambda output, batch: (output[:, 0] - batch["target"]).square().mean(),
)
"""


def test_a_task(command, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])
    (tmp_path / "diagnosed.py").write_text(TASK)
    status, printed, _ = command("diagnose --task diagnosed.py:task --batches 1 --training --json")
    stored, task = json.loads(printed), sys.modules.pop("diagnosed").task
    assert (status, stored["batches"], stored["training"]) == (0, 1, True)
    model, batch = task.build(seed=0), task.validation[0]
    task.loss(model(batch["features"]), batch).backward()
    expected = nn.utils.get_total_norm([p.grad for p in model.parameters()]).item()
    assert stored["gradient_norm"] == pytest.approx(expected, 1e-5)

    for arguments, message in [
        ("", "Give either a model"),
        ("gpt2 --task diagnosed.py", "Give either a model"),
        ("--task diagnosed.py --text a.txt", "A task has its own data"),
        ("--task diagnosed.py:task -o diagnosed.py --overwrite", "part of the input"),
    ]:
        status, _, errors = command(f"diagnose {arguments}")
        assert status != 0
        assert message in errors


@pytest.mark.slow
@pytest.mark.parametrize("name", ["report.json", "report.html"])
def test_a_report_that_appears_meanwhile_is_kept(command, folders, tmp_path, monkeypatch, name):
    def beside_another_run(*arguments, **options):
        (tmp_path / name).write_text("theirs")
        return original(*arguments, **options)

    original = diagnostics.diagnose
    monkeypatch.setattr(diagnostics, "diagnose", beside_another_run)
    status, _, errors = command(f"diagnose {folders}/vision -o {name}")
    assert (status, (tmp_path / name).read_text()) == (1, "theirs")
    assert "exists" in errors


def test_images_and_the_built_in_photograph(command, folders, tmp_path):
    (tmp_path / "photos" / "cats").mkdir(parents=True)
    for name, mode in {"a.JPG": "RGB", "cats/b.png": "RGBA", "c.png": "L"}.items():
        Image.effect_noise((40, 30), 50).convert(mode).save(tmp_path / "photos" / name)
    for name in ("notes.txt", "._a.JPG"):
        (tmp_path / "photos" / name).write_text("not an image")
    own = json.loads(command(f"diagnose {folders}/vision --images photos --batch-size 1 --json")[1])
    assert (own["batches"], own["notes"]) == (3, [])
    assert "built-in photograph" in command(f"diagnose {folders}/vision")[1]


def test_sixteen_bit_and_transparent_images_are_read_as_a_viewer_shows_them(tmp_path):
    Image.new("I;16", (2, 2), 128 * 257).save(tmp_path / "deep.png")
    Image.new("RGBA", (2, 2), (9, 9, 9, 0)).save(tmp_path / "clear.png")
    opened = [open_image(path) for path in list_images(tmp_path)]
    assert [image.getpixel((0, 0)) for image in opened] == [(255,) * 3, (128,) * 3]
    Image.new("F", (2, 2), 0.5).save(tmp_path / "float.tif")
    with pytest.raises(FileError, match="no fixed range"):
        open_image(tmp_path / "float.tif")


def test_a_model_without_its_tokenizer_gets_random_input_and_a_note(command, folders):
    assert "so the input is random" in command(f"diagnose {folders}/bare")[1]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("nobody/no-such-model", "Cannot load the model 'nobody/no-such-model'"),
        ("./missing", "does not exist"),
        ("{}/text --text empty.txt", "empty.txt is empty"),
        ("{}/text --text missing.txt", "missing.txt does not exist"),
        ("{}/text --text own.txt --images broken", "not both"),
        ("{}/text --images broken", "reads input_ids, not images"),
        ("{}/bare --text own.txt", "tokenizer cannot be loaded"),
        ("{}/vision --text own.txt", "reads pixel_values, not text"),
        ("{}/vision --images broken -o new.html", "Cannot read the image"),
        ("{}/vision --images {}/text", "holds no images"),
        ("{}/vision --loss", "needs a model that generates text"),
        ("{}/text -o old.html", "pass --overwrite"),
        ("{}/text -o own.txt/new.html", "own.txt is not a folder"),
        ("{}/text --text own.txt -o own.txt --overwrite", "part of the input"),
        ("{}/text -o {}/text/config.json --overwrite", "part of the input"),
    ],
)
def test_bad_input_gets_one_message_and_writes_nothing(
    command, folders, tmp_path, arguments, cause
):
    (tmp_path / "broken").mkdir()
    files = {"empty.txt": "", "own.txt": "the a", "old.html": "old", "broken/a.png": "no image"}
    for name, content in files.items():
        (tmp_path / name).write_text(content)
    status, table, message = command(f"diagnose --quiet {arguments.replace('{}', str(folders))}")
    assert (status, table, message.count("\n")) == (1, "", 1)
    assert cause in message
    left = (path for path in tmp_path.rglob("*") if path.is_file())
    assert {path.relative_to(tmp_path).as_posix(): path.read_text() for path in left} == files


def test_a_narrow_terminal_loses_no_name_and_no_digit(monkeypatch):
    header = ["Block", *(f"Column{index}" for index in range(9))]
    row = ["transformer.h.11", *(f"-0.0001{index}" for index in range(9))]
    monkeypatch.setattr(terminal, "_UNLIMITED", 80)
    text = terminal.to_text(Table(header, [row], numeric=range(1, 10)))
    assert {*header, *row} <= set(text.split())


class Page(html.parser.HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.links, self.text = set(), [], ""
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


@pytest.mark.slow
def test_names_stay_text_and_the_page_needs_no_other_file():
    name = '"><script>alert(1)</script>[red]$x_$\x1b[2J'
    model = nn.Sequential()
    model.add_module(name, nn.LayerNorm(8, eps=50.0))
    model.name_or_path = name
    diagnosis, shown = diagnose(model, torch.randn(2, 4, 8)), name.replace("\x1b", "\\x1b")
    assert repr(diagnosis).count(shown) >= 3
    assert "\x1b" not in repr(diagnosis)
    page = Page(diagnosis._repr_html_())
    assert page.text.count(shown) >= 3
    assert page.tags.isdisjoint({"script", "html", "body"})  # a notebook takes a fragment
    assert {link.partition(",")[0] for link in page.links} == {"data:image/svg+xml;base64"}
