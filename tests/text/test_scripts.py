"""Folding scripts, scoring under a fold, and noisy pairs."""

import collections
import itertools
import json
import random
import unicodedata
from pathlib import Path

import pytest
import sacrebleu

from normkit.errors import InputError, OptionError
from normkit.text import FoldScript, apply_edits, load_pipeline, noisy_pairs, score_folded
from normkit.text.scripts.alphabets import ALPHABETS
from normkit.text.scripts.folding import LANGUAGES, folded_letters

# The letters and marks of each locale's exemplar set in Unicode's CLDR, as ICU 77.1 has them.
CLDR = json.loads(Path(__file__).with_name("cldr_alphabets.json").read_text("utf-8"))


@pytest.mark.parametrize("language", ALPHABETS)
def test_a_language_keeps_all_its_letters(language):
    assert FoldScript(language)(" ".join(CLDR[language])).edits == ()


@pytest.mark.parametrize(
    ("language", "written", "folded", "rules"),
    [
        ("fa", "\u0643\u064a\u0664", "\u06a9\u06cc\u06f4", ["variant", "variant", "digit"]),
        ("ar", "\u06a9\u06cc\u06f4", "\u0643\u064a\u0664", ["variant", "variant", "digit"]),
        ("fa", "\ufedb\u0640\ufefc", "\u06a9\u0644\u0627", None),
        ("fa", "\ufedb", "\u06a9", ["presentation form > variant"]),
        ("fa", "\u064a\u0654 \u06cc\u064e\u0654", "\u0626 \u0626\u064e", ["composition"] * 2),
        ("fa", "\u0647\u200c\u0647\u0627", "\u0647\u200c\u0647\u0627", []),
        ("ar", "\u0634\u0640\u0654", "\u0634\u0640\u0654", []),
        ("ur", "\u0647\u06be\u06d2", "\u06c1\u06be\u06d2", ["variant"]),
        ("ckb", "\u0647\u200c\u0647 \ufeea", "\u06d5\u0647 \u06d5", None),
        ("am", "ሐኃሠዓፆኸ", "ሀሀሰአጾኸ", ["homophone"] * 5),
        ("ti", "ሐኃሠዓፆኸ", "ሐሃሰዓጾኸ", ["homophone"] * 3),
        ("gez", "ሐኃሠዓፆ", "ሐኃሠዓፆ", []),
    ],
)
def test_folds(language, written, folded, rules):
    result = FoldScript(language)(written)
    assert result.text == folded
    assert rules is None or [edit.rule for edit in result.edits] == rules


@pytest.mark.parametrize("language", ["am", "ti"])
def test_a_homophone_keeps_its_vowel_by_its_unicode_name(language):
    def vowel(syllable):
        return unicodedata.name(syllable).split()[-1].lstrip("HXKSZT")

    changed = {old for old, new in folded_letters(language).items() if vowel(old) != vowel(new)}
    assert changed == (set("ሃሓኃኻኣዓሗ") if language == "am" else set())


@pytest.mark.slow
@pytest.mark.parametrize("language", LANGUAGES)
def test_folding_twice_equals_folding_once(language):
    blocks = [(0x600, 0x700), (0xFB50, 0xFE00), (0xFE70, 0xFF00), (0x1200, 0x1380)]
    everything = [chr(code) for block in blocks for code in range(*block)]
    marks = [*"\u0654\u0655\u0653\u064e\u0651\u0670\u0640\u200c\ufe77\ufe76\u0301", "\u0654" * 29]
    letters = [*folded_letters(language), *"\u0627\u0647\u0648\u06d5\u06cc\u064a\u06c1\ufeea"]
    draws, fold = random.Random(0), FoldScript(language)
    clusters = map("".join, itertools.product(letters, marks, marks))
    jumble = draws.choices(marks * 3 + letters, k=2000) + draws.choices(everything, k=500)
    draws.shuffle(jumble)
    for text in (" ".join(everything), " ".join(clusters), "".join(jumble)):
        once = fold(text)
        assert apply_edits(text, once.edits) == once.text
        assert fold(once.text).edits == ()


@pytest.mark.parametrize("language", ALPHABETS)
def test_canonically_equivalent_texts_fold_alike(language):
    text, fold = " ".join(map(chr, range(0x621, 0x6D6))), FoldScript(language)
    text = " ".join(letter for letter in text.split() if unicodedata.category(letter) == "Lo")
    assert fold(unicodedata.normalize("NFD", text)).text == fold(text).text


def test_scores_are_sacrebleus_on_the_same_fold_of_both_sides():
    predictions, references = ["ፀሐይ ወጣ ዛሬ ጠዋት ነው", "ሰላም ነው"], ["ጸሀይ ወጣ ዛሬ ጠዋት ነው", "ሠላም ነበር"]
    scores = score_folded(predictions, references, "am")
    folded = [references[0], "ሰላም ነው"], [references[0], "ሰላም ነበር"]
    for ours, exact, (left, right) in [
        (scores.written, 0, (predictions, references)),
        (scores.folded, 50, folded),
    ]:
        chrf, bleu = sacrebleu.corpus_chrf(left, [right]), sacrebleu.corpus_bleu(left, [right])
        assert ours == pytest.approx((exact, chrf.score, bleu.score))


@pytest.mark.parametrize("sides", [(["a"], ["a", "b"]), ([], []), ("ab", "ab"), ([None], ["a"])])
def test_scoring_refuses_sides_that_do_not_pair(sides):
    with pytest.raises(InputError):
        score_folded(*sides, "am")


def test_a_level_is_the_share_of_letters_replaced_everywhere():
    table = {letter: [letter.upper()] for letter in "abcdefghij"}
    for pair in noisy_pairs(["abcdefghij abcdefghij"], table):
        first, second = pair.noisy.split()
        assert first == second
        assert sum(map(str.isupper, first)) == pair.level // 10


def test_the_longest_letter_wins_and_a_stand_in_is_final():
    (pair,) = noisy_pairs(
        ["aab c", " "], {"a": ["b"], "aa": ["c"], "b": [""], "c": ["a"]}, levels=[100]
    )
    assert pair.noisy == "c a"


def test_pairs_depend_on_the_seed_and_the_sentence_alone():
    sentences = [f"ڕۆژێکی خۆش بە {number}" for number in range(1000)]
    pairs = list(noisy_pairs(sentences, "ckb-fa", levels=[60]))
    assert list(noisy_pairs(sentences[9::-1], "ckb-fa", levels=[60])) == pairs[9::-1]
    assert list(noisy_pairs(sentences[:10], "ckb-fa", levels=[60], seed=1)) != pairs[:10]
    splits = collections.Counter(pair.split for pair in pairs)
    assert splits == pytest.approx({"train": 800, "dev": 100, "test": 100}, abs=35)
    assert len({pair.split for pair in noisy_pairs(sentences[:1], "ckb-ar")}) == 1


def test_a_fold_undoes_its_own_noise():
    for pair in noisy_pairs(["ሰላም ጸሀይ አለ"], "am"):
        assert pair.noisy != pair.clean == FoldScript("am")(pair.noisy).text


@pytest.mark.parametrize(
    ("table", "levels"),
    [("ckb", [0]), ("ckb", [0.2]), ("kurdish", [20]), ({}, [20]), ({"a": "bc"}, [20])],
)
def test_noise_refuses_bad_options_at_once(table, levels):
    with pytest.raises(OptionError):
        noisy_pairs([], table, levels=levels)


def test_spell_out_and_fold_commands_and_pipeline(command):
    Path("in.txt").write_text("ሠ 2 kg\n", "utf-16")
    assert command("text spell-out in.txt --language en")[:2] == (0, "ሠ two kilograms\n")
    assert command("text fold in.txt --language ti")[:2] == (0, "ሰ 2 kg\n")
    step = '[[steps]]\nname = "{}"\nlanguage = "{}"\n'
    Path("p.toml").write_text(step.format("fold", "am") + step.format("spell-out", "lt"))
    assert load_pipeline("p.toml")("ሠ 2 kg").text == "ሰ du kilogramai"


def test_score_command(command):
    Path("p.txt").write_text("ሠላም\n\n", "utf-8")
    Path("r.txt").write_text("ሰላም\nነው\n\n\n", "utf-8")
    scores = json.loads(command("text evaluate-fold p.txt r.txt --language am --json")[1])
    assert (scores["lines"], scores["written"]["exact"], scores["folded"]["exact"]) == (2, 0, 50)
    assert "50.00" in command("text evaluate-fold p.txt r.txt --language am")[1]
    status, _, error = command("text evaluate-fold p.txt r.txt --language am -o r.txt --overwrite")
    assert status
    assert "is an input" in error
    Path("p.txt").write_text("ሠላም\n", "utf-8")
    status, _, error = command("text evaluate-fold p.txt r.txt --language am")
    assert status
    assert "one prediction for each" in error


def test_noise_command(command):
    Path("in.txt").write_text("šeši\n", "utf-8")
    Path("t.tsv").write_text('Lithuanian\tEnglish\nš\t"sh"\t\ni\tNULL\n', "utf-8")
    assert json.loads(command("text noise in.txt --table t.tsv --level 100")[1])["noisy"] == "shesh"
    assert "No sentence was changed" in command("text noise in.txt --table ckb-fa")[2]
    Path("t.tsv").write_text("š\tsh\ni,y\n", "utf-8")
    status, _, error = command("text noise in.txt --table t.tsv -o out.jsonl")
    assert status
    assert "line 2" in error
    assert not Path("out.jsonl").exists()
