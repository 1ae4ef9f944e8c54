"""Clean-up in pieces, against the standard library on the whole text."""

import re
import unicodedata

import ftfy.bad_codecs  # noqa: F401  (it adds the codec that passes cp1252's unused bytes on)
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from normkit import NormkitError
from normkit.text import Clean, Edit, apply_edits

# Marks in several orders, Hangul letters that merge, and letters that grow as their case goes.
HARD = (
    "aE< \t\n\xa0\xa8ßİǰᾼẞΣﬁ㎒가\u0301\u0323\u0338\u0345\u1100\u1161\u11a8\u3131\u314f\uff76\uff9e"
)
TEXTS = st.text(st.sampled_from(HARD) | st.characters(), max_size=12)


@pytest.mark.slow
@settings(max_examples=400)
@given(TEXTS, st.sampled_from(["NFC", "NFD", "NFKC", "NFKD"]), st.booleans(), st.booleans())
def test_the_edits_give_the_normal_form_and_twice_is_once(text, form, casefold, whitespace):
    expected = text
    if casefold:
        expected = unicodedata.normalize("NFD", expected).casefold()
        if "K" in form:
            expected = unicodedata.normalize("NFKD", expected).casefold()
    expected = unicodedata.normalize(form, expected)
    if whitespace:
        expected = re.sub("[^\r\n]+", lambda line: " ".join(line[0].split()), expected)
    clean = Clean(form, casefold=casefold, whitespace=whitespace, repair=False)
    assert apply_edits(text, clean(text).edits) == expected
    assert clean(expected).edits == ()


def test_edits_are_as_small_as_a_character():
    assert Clean("nfkc", casefold=True)("ABe\u0301  中\uff11文").edits == (
        Edit(0, 2, "ab", "casefold"),
        Edit(2, 4, "é", "NFKC"),
        Edit(4, 6, " ", "whitespace"),
        Edit(7, 8, "1", "NFKC"),
    )


@pytest.mark.parametrize("word", ["Müller", "voilà", "naïve “quote”", "Иванов", "東京都", "ok 😀"])
@pytest.mark.parametrize("code_page", ["latin-1", "sloppy-windows-1252"])
@pytest.mark.parametrize("times", [1, 2])
def test_mojibake_is_repaired(word, code_page, times):
    garbled = text = f"say {word} now"
    for _ in range(times):
        garbled = garbled.encode().decode(code_page)
    assert Clean()(f"{garbled}\n{text}").text == f"{text}\n{text}"


def test_repairs_are_traced():
    assert Clean()("cafÃ©s &amp;amp; crÃ¨me&nbsp;2").edits == (
        Edit(3, 5, "é", "mojibake"),
        Edit(7, 16, "&", "entity"),
        Edit(19, 21, "è", "mojibake"),
        Edit(23, 29, " ", "entity > whitespace"),
    )


@pytest.mark.parametrize(
    "text", ["IRMÃ DULCE", "“ﬁne” Brontë…”", "<b>a &lt; b</b>", "R&D; a&#10;b", "&#99999999;"]
)
def test_sound_text_is_not_repaired(text):
    assert Clean()(text).edits == ()


def test_a_last_capital_is_mojibake_only_beside_other_mojibake():
    assert Clean()("MISUTÂ\xa0AJIKKO").text == "MISUTÂ AJIKKO"
    assert Clean()("IRMÃ\xa0DULCE").text == "IRMÃ DULCE"
    assert Clean()("NEWÂ\xa0YORK cafÃ©").text == "NEW YORK café"
    assert Clean()("NASAÂ\xa0said").text == "NASA said"


@settings(max_examples=300)
@given(
    st.lists(st.sampled_from([*"&\uff06;ÃÂ©\xa0\t aA\u0303<", "amp;", "&lt;", "â€™"]), max_size=8),
    st.sampled_from(["NFC", "NFD", "NFKC"]),
    st.booleans(),
)
def test_repairing_twice_is_once(pieces, form, casefold):
    clean = Clean(form, casefold=casefold)
    assert clean(clean("".join(pieces)).text).edits == ()


def test_refusals():
    with pytest.raises(NormkitError, match="Character 2 is followed by over 255"):
        Clean()("ab" + "\u0301\u0323" * 128)
    with pytest.raises(NormkitError, match="Choose from: NFC, NFD"):
        Clean("NFX")
