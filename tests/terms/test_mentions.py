"""Abbreviations, composites and contexts."""

import pytest

from normkit.terms import Linker
from normkit.terms.search.mentions import expand_abbreviations, split_composite

DISEASES = {
    "breast": "breast cancer",
    "ovary": "ovarian cancer",
    "wilson": "Wilson disease",
    "wolman": ["Wolman disease", "WD"],
    "hfm": "hand, foot and mouth disease",
    "hand": "hand disease",
    "foot": "foot disease",
    "mouth": "mouth disease",
}


@pytest.fixture(scope="module")
def linker():
    return Linker(DISEASES, encoder=None)


@pytest.mark.parametrize(
    ("text", "context", "expected"),
    [
        (
            "HSF",
            "We cloned the heat shock transcription factor (HSF).",
            "heat shock transcription factor",
        ),
        ("DM", "In myotonic dystrophy (DM), repeats grow.", "myotonic dystrophy"),
        ("WD carriers", "Of Wilson disease (WD; MIM 277900) ...", "Wilson disease carriers"),
        ("CCMs", "A cerebral cavernous malformation (CCM) is", "cerebral cavernous malformation"),
        ("Wilson disease (WD)", "Wilson disease (WD) is rare.", "Wilson disease"),
        (
            "AAPC",
            "adenomatous polyposis coli (APC) and attenuated APC (AAPC)",
            "attenuated adenomatous polyposis coli",
        ),
        ("HH", "In hereditary hemochromatosis (HH), iron", "hereditary hemochromatosis"),
        ("LN syndrome", "The Lesch-Nyhan syndrome (LN) is", "Lesch-Nyhan syndrome"),
        ("ALD", "adrenoleukodystrophy/adrenomyeloneuropathy (ALD/AMN)", "adrenoleukodystrophy"),
        ("AMN", "adrenoleukodystrophy/adrenomyeloneuropathy (ALD/AMN)", "adrenomyeloneuropathy"),
        ("WD", "Wilson disease or Menkes disease (WD/MD)", "Wilson disease"),
        ("ALD", "X-linked adrenoleukodystrophy (X-ALD)", "adrenoleukodystrophy"),
        ("T cells", "ataxia-telangiectasia (A-T)", "T cells"),
        ("DMD", "Duchenne and Becker muscular dystrophy (DMD/BMD)", "DMD"),
        ("WDR", "Wilson disease (WD)", "WDR"),
        ("XQ", "Wilson disease (XQ)", "XQ"),
        ("rare", "a really rather odd case (rare)", "rare"),
        ("WD", "Wilson disease. Others (WD)", "WD"),
    ],
)
def test_a_short_form_is_spelled_out_where_the_context_defines_it(text, context, expected):
    assert expand_abbreviations(text, context) == expected


def test_a_definition_outweighs_an_alias(linker):
    matches = linker.link(["WD", "WD"], ["Wilson disease (WD) is recessive.", None])
    assert [match.id for match in matches] == ["wilson", "wolman"]


def test_a_known_phrase_is_spelled_out_only_into_another_known_one():
    names = {"a": "low GC activity", "b": "glucocerebrosidase activity", "c": "GC deficiency"}
    linker = Linker(names | {"d": "glucocerebrosidase deficiency"}, encoder=None)
    matches = linker.link(["low GC activity", "GC deficiency"], ["glucocerebrosidase (GC)"] * 2)
    assert [match.id for match in matches] == ["a", "d"]


@pytest.mark.parametrize(
    ("text", "parts"),
    [
        ("breast and/or ovarian cancer", ["breast cancer", "ovarian cancer"]),
        ("breast cancer & skin cancer", ["breast cancer", "skin cancer"]),
        ("Koch und Kellner", ["Koch", "Kellner"]),
        ("sandwich maker", []),
        ("a, b, c, d, e, f and g", []),
    ],
)
def test_a_coordination_is_split(text, parts):
    assert split_composite(text) == parts


def test_a_composite_leads_with_its_parts(linker):
    first, second, *_ = linker.candidates(["breast and ovarian cancer"])[0]
    assert [part.id for part in first.parts] == ["breast", "ovary"]
    assert {first.id, second.id} == {"breast", "ovary"}


@pytest.mark.parametrize("text", ["hand, foot and mouth disease", "hand foot and mouth diseases"])
def test_a_name_with_a_conjunction_stays_whole(linker, text):
    (match,) = linker.link([text])
    assert (match.id, match.parts) == ("hfm", ())


ENGINEERS = {"code": "software engineer", "roads": "civil engineer"}


def test_a_context_is_compared_with_the_names():
    matches = Linker(ENGINEERS, encoder=None).link(
        ["engineer"] * 2, ["software testing", ["civil works", "surveying"]]
    )
    assert [match.id for match in matches] == ["code", "roads"]


def test_a_context_is_compared_with_those_of_the_examples():
    examples = [("engineer", "code", "python, git"), ("engineer", "roads", "asphalt, bridges")]
    linker = Linker(ENGINEERS, examples=examples, encoder=None)
    matches = linker.link(["engineer"] * 2, ["bridges", "git"])
    assert [match.id for match in matches] == ["roads", "code"]
