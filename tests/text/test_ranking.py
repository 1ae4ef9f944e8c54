"""The learner and the stored form that the lexical normalizer and the keyphrase extractor share."""

import gzip
import json
from pathlib import Path

import numpy as np
import pytest
import torch

from normkit.errors import FileError, OptionError
from normkit.text import Clean, KeyphraseExtractor, LexicalNormalizer
from normkit.text.ranking import Group, Ranker, _Batch, held_out
from normkit.text.stored import save_model

FORMATS = Path(__file__).parents[1] / "formats"
LEXICAL, KEYPHRASES = FORMATS / "lexical-v1.json", FORMATS / "keyphrases-v1.json"


def groups(count, seed):
    """The right row has the largest product of two features, which no linear score can find."""
    rows = np.random.default_rng(seed).normal(size=(count, 4, 4)).astype(np.float32)
    rows[..., 0], rows[..., 3] = 0, 7
    products = rows[..., 1] * rows[..., 2]
    return [Group(x, list(p == p.max())) for x, p in zip(rows, products, strict=True)]


def test_gradients_are_torchs_for_the_listnet_loss():
    random = np.random.default_rng(0)
    rights = [True, False], [True, False, True, False], [True]
    some = [Group(random.normal(size=(len(r), 3)).astype(np.float32), r) for r in rights]
    weights = [random.normal(size=shape).astype(np.float32) for shape in ((3, 5), 5, 5)]
    hidden, bias, output = tensors = [torch.tensor(w, requires_grad=True) for w in weights]
    for features, right in some:
        x, target = torch.tensor(features), torch.tensor(right) / sum(right)
        scores = x[:, 0] + (x @ hidden + bias).relu() @ output
        (torch.nn.functional.cross_entropy(scores, target) / len(some)).backward()
    ours = _Batch.of(some, np.float32(0), np.float32(1)).gradients(*weights)
    for gradient, tensor in zip(ours, tensors, strict=True):
        np.testing.assert_allclose(gradient, tensor.grad, atol=1e-5)


def test_it_learns_an_interaction_and_ignores_a_feature_that_never_varied():
    ranker = Ranker.fit(groups(400, 0), seed=0, stage=print)
    unseen = groups(200, 1)
    assert np.mean([right[ranker.scores(x).argmax()] for x, right in unseen]) > 0.8
    x = unseen[0].features
    np.testing.assert_array_equal(ranker.scores(x), ranker.scores(x * np.float32([1, 1, 1, -9])))


@pytest.mark.parametrize("count", [1, 9, 10, 37])
def test_every_item_is_held_out_once(count):
    assert sorted(index for fold in held_out(count) for index in fold) == list(range(count))


def test_files_of_version_1_give_what_they_gave():
    expected = json.loads((FORMATS / "text-models-v1-output.json").read_text())
    assert LexicalNormalizer.load(LEXICAL)(expected["post"]).text == expected["normalized"]
    found = KeyphraseExtractor.load(KEYPHRASES).extract(expected["story"], 3)
    assert dict(found) == pytest.approx(expected["keyphrases"], rel=1e-4)


def test_a_model_survives_an_editor(tmp_path):
    text = json.dumps(json.loads(LEXICAL.read_text()), indent=1).replace("\n", "\r\n")
    (tmp_path / "model").write_bytes(gzip.compress(text.encode("utf-16")))
    assert LexicalNormalizer.load(tmp_path / "model")("u").text == "you"


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text[: len(text) // 2], "is damaged"),
        (lambda text: text.replace("you", "yon"), "checksum"),
        (lambda text: text.replace('"format_version":1', '"format_version":2'), "Upgrade"),
        (lambda text: text.replace('"model"', '"modal"'), "lacks 'model'"),
        (lambda _: KEYPHRASES.read_text(), "holds a keyphrase extractor"),
        (lambda _: "[1]", "was not written by"),
        (lambda _: "[" * 100_000, "is damaged"),
        (lambda _: "", "is empty"),
    ],
)
def test_a_damaged_file_is_named(tmp_path, damage, message):
    (tmp_path / "model.json").write_text(damage(LEXICAL.read_text()))
    with pytest.raises(FileError, match=rf"model\.json.*{message}"):
        LexicalNormalizer.load(tmp_path / "model.json")


@pytest.mark.parametrize(
    ("sample", "part", "change"),
    [
        (LEXICAL, "ranker", {"bias": [0.0, 0.0, 0.0]}),
        (LEXICAL, "words", {"you": "often"}),
        (LEXICAL, "counts", {"forms": {"u": 1}}),
        (LEXICAL, "counts", {"forms": {}}),
        (LEXICAL, "counts", {"bigrams": [1]}),
        (KEYPHRASES, "ranker", {"hidden": [[0.0]] * 33, "bias": [0.0], "output": [float("nan")]}),
        (KEYPHRASES, "counts", {"seen": {"documents": -1}}),
        (KEYPHRASES, "options", {"light_filter": 7}),
    ],
)
def test_content_is_checked_beyond_its_checksum(tmp_path, sample, part, change):
    stored = json.loads(sample.read_text())
    stored["model"][part] |= change
    save_model(tmp_path / "model.json", stored["kind"], stored["model"], overwrite=False)
    with pytest.raises(FileError, match="is damaged"):
        (LexicalNormalizer if sample == LEXICAL else KeyphraseExtractor).load(
            tmp_path / "model.json"
        )


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: LexicalNormalizer().fit([[("u", "you"), ("a", "a")]], seed=None), "seed must be"),
        (lambda: KeyphraseExtractor().fit([("Floods came.", ["floods"])], seed=-1), "seed must be"),
        (lambda: KeyphraseExtractor(coreference="false"), "True or False"),
        (lambda: Clean(casefold="false"), "True or False"),
    ],
)
def test_a_bad_option_is_refused_before_any_work(call, message):
    with pytest.raises(OptionError, match=message):
        call()
