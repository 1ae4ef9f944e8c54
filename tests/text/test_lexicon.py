"""Lexicons, against regular expressions and against phrasings written out one by one."""

import itertools
import pickle
import re
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from normkit import NormkitError
from normkit.text import Command, Edit, Lexicon, apply_edits

ENGLISH, CHINESE = Lexicon.load("example:en"), Lexicon.load("example:zh")


@pytest.mark.slow
@pytest.mark.parametrize(("letters", "space"), [("abc", " "), ("甲乙丙", "")])
@settings(max_examples=60)
@given(data=st.data())
def test_phrases_match_as_an_alternation_does_with_its_longest_first(letters, space, data):
    def texts(most):
        return st.lists(st.sampled_from(letters), min_size=1, max_size=most).map(space.join)

    phrases = data.draw(st.lists(texts(4), min_size=1, max_size=6, unique=True))
    text = data.draw(texts(20))
    names = {phrase: chr(ord("一") + number) for number, phrase in enumerate(phrases)}
    lexicon = Lexicon({"classes": {"c": {name: [phrase] for phrase, name in names.items()}}})
    longest_first = "|".join(sorted(phrases, key=len, reverse=True))
    assert lexicon(text).text == re.sub(longest_first, lambda found: names[found[0]], text)


@settings(max_examples=150)
@given(st.lists(st.sampled_from(["send", "to", "by", "ann", "x", "7"]), max_size=14).map(" ".join))
def test_free_text_ends_where_a_lazy_regular_expression_ends_it(text):
    text = f"send {text} to ann x by 7"
    pattern = "send {what:text} to {who} {how:text} by {n:number}"
    lexicon = Lexicon({"classes": {"who": {"ann": []}}, "commands": {"send": {pattern: []}}})
    expected = re.finditer(r"send (?P<what>.+?) to (?P<who>ann) (?P<how>.+?) by (?P<n>7)", text)
    commands = [Command("send", found.groupdict(), *found.span()) for found in expected]
    assert lexicon.parse(text).commands == commands


def test_every_combination_of_synonyms_is_one_command():
    english = itertools.product(
        ["", "Please, could you "],
        ["turn on {}", "POWER  UP {}", "switch {} on"],
        ["the {0} {1}", "my {1} in the {0}"],
        ["living room", "lounge", "sitting room"],
        ["light", "Lamps", "light bulb"],
    )
    for polite, verb, target, room, device in english:
        text, (command,), unparsed = ENGLISH.parse(
            polite + verb.format(target.format(room, device))
        )
        assert (text, command.name, unparsed) == ("turn on living room light", "turn_on", [])
        assert command.slots == {
            "target": "living room light",
            "target.room": "living room",
            "target.device": "light",
        }
    chinese = itertools.product(
        ["请帮我{0}一下{1}的{2}", "把{1}里的{2}{0}吧", "将 {1} {2} {0}"],
        ["关闭", "关掉", "关上"],
        ["客厅", "起居室"],
        ["电视", "电视机", "\uff34\uff36"],
    )
    for order, *words in chinese:
        text, (command,), _ = CHINESE.parse(order.format(*words))
        assert (text, command.slots["action"]) == ("关闭客厅电视", "关闭")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("lexicon", "words"),
    [
        (ENGLISH, "turn switch on off lamp fan in lounge the please , . ( 7 at remind-me x \n"),
        (ENGLISH, "remind_me_to at 7 the please ? x make_it degrees in kitchen \r\n \ud800 \u0301"),
        (CHINESE, "请 把 的 吧 酒 开启 电灯 客厅 里 提醒我 7 点 TV x 。"),
    ],
)
@settings(max_examples=100)
@given(data=st.data())
def test_the_edits_give_the_output_and_keep_the_lines(lexicon, words, data):
    pieces = st.tuples(st.sampled_from(words.split(" ")), st.sampled_from(["", " ", " ", "\t "]))
    text = "".join(itertools.chain(*data.draw(st.lists(pieces, max_size=12)))).replace("_", " ")
    result = lexicon(text)
    assert apply_edits(text, result.edits) == result.text == lexicon.parse(text).text
    assert re.findall("[\r\n]", result.text) == re.findall("[\r\n]", text)


@settings(max_examples=100)
@given(st.text(st.characters(exclude_characters="zZ\u2124\u2128", max_codepoint=0xFF00)))
def test_text_that_no_rule_matches_is_left_alone(text):
    assert Lexicon({"fillers": ["zzz"], "classes": {"c": {"z z": ["zz"]}}})(text).edits == ()


RULES = {
    "fillers": ["um", "a", "~", "[laughs]"],
    "classes": {
        "unit": {"percent": ["%"], "light [bulb]": ["lamp"], r"\{x\}": ["ex"], "café": ["it's"]},
        "fruit": {"orange": ["jaffa"], "apple": ["pom"]},
        "colour": {"amber": ["jaffa"]},
    },
    "commands": {
        "paint": {"paint {colour}": []},
        "play": {"play {song:text}": ["{song:text} now"]},
    },
}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("  um x um um y um  ", "  x y  "),
        ("x um. (um y) um (z)", "x. (y) (z)"),
        ("x~y x~ y x ~y [laughs]", "x y x y x y"),
        ("umbrella a.txt a-frame a@b.c ❤️x", "umbrella a.txt a-frame a@b.c ❤️x"),
        ("5%% x", "5 percent percent x"),
        ("Light, lamp, ex", "light bulb, light bulb, {x}"),
        ("CAFE\u0301 it\u2019s", "café café"),
        ("pom jaffa", "apple jaffa"),  # of two classes, and nothing says which
        ("paint jaffa", "paint amber"),
        ("Play  a lamp um !", "play a lamp um !"),
        ("a lamp now\nplay\nx", "play a lamp\nplay\nx"),
    ],
)
def test_rewriting(text, expected):
    assert Lexicon(RULES)(text).text == expected


def test_switches():
    rules = {"fillers": ["the"], "classes": {"c": {"ON": ["turn on"]}}}
    assert Lexicon(rules)("turnonthelight Turn on").text == "turnonthelight ON"
    assert Lexicon({**rules, "word_boundaries": False})("turnonthelight").text == "ONlight"
    assert Lexicon({**rules, "case_sensitive": True})("Turn on turn on").text == "Turn on ON"


def test_edits_name_their_rules_and_a_copy_works_alike():
    edits = (Edit(0, 4, "", "filler"), Edit(4, 9, "television", "device"))
    assert pickle.loads(pickle.dumps(ENGLISH))("the telly").edits == edits
    assert CHINESE("申请去酒吧吧").text == "申请去酒吧"


def test_what_lies_outside_the_commands_is_reported():
    _, commands, unparsed = ENGLISH.parse("Don't put the fan on.\nmake it -3.5 degrees!")
    assert [(c.name, c.start, c.end) for c in commands] == [
        ("turn_on", 6, 20),
        ("set_temperature", 22, 42),
    ]
    assert (commands[1].slots, unparsed) == ({"degrees": "-3.5"}, ["Don't"])


@pytest.mark.parametrize("unit", ["remind me to ", "remind me to at ", "turn lamp in ", "the "])
def test_the_work_is_linear_in_the_text(unit):
    rules = {"commands": {"c": {"remind me to {a:text} at {b:text} never": []}}}

    def calls(lexicon, text):
        counter = itertools.count()
        sys.setprofile(lambda *_: next(counter))
        try:
            lexicon.parse(text)
        finally:
            sys.setprofile(None)
        return next(counter)

    for lexicon in (ENGLISH, Lexicon(rules)):
        assert calls(lexicon, unit * 200) < 4.2 * calls(lexicon, unit * 50)


_LAYERS = "".join(f'[classes.c{n + 1}]\n"{{c{n}}}" = []\n' for n in range(33))
_TEXTS = "".join(f'"w{n} {{text}}" = []\n' for n in range(1001))


@pytest.mark.parametrize(
    ("content", "place", "cause"),
    [
        ('\nfilers = ["a"]', "line 2, filers", "Did you mean 'fillers'"),
        ('fillers = "a"', "line 1, fillers", "Write a list"),
        ('fillers = [\n"a", # "b",\n\n 3]', "line 4, fillers[2]", "not 3"),
        ('fillers = ["""\na\n""", " "]', "line 3, fillers[2]", "empty"),
        ('fillers = ["a"]\nkeep = ["A"]', "line 2, keep[1]", "also fillers[1]"),
        ('fillers = ["a"]\n[classes.c]\nb = ["a"]', "line 3, classes.c.b[1]", "also fillers[1]"),
        ("case_sensitive = 1", "line 1, case_sensitive", "true or false"),
        ("format_version = 2", "line 1, format_version", "reads version 1"),
        ("# nothing", "rules.toml:", "no rules"),
        ('[classes]\nc = ["a"]', "line 2, classes.c", "Write [classes.c]"),
        ("[[classes]]", "line 1, classes", "Write a table"),
        ("[classes.'a b']\nx = []", 'line 1, classes."a b"', "Rename"),
        ("[classes.number]\nx = []", "line 1, classes.number", "built in"),
        ('[classes.c]\na = ["x"]\n"\\u0062" = ["X"]', "line 3, classes.c.b[1]", "classes.c.a[1]"),
        ('[classes.c]\na = ["b"]\n[classes.d]\nb = ["a"]', "classes.", "cycle"),
        ('[classes.c]\n"{c} x" = []', 'line 2, classes.c."{c} x"', "cycle: c > c"),
        ('classes.c."{d}" = []\nclasses.d = { "{c}" = [] }', "line ", "cycle"),
        ('classes = { c = { a = [], b = [\n"{cc}"] } }', "line 2, classes.c.b[1]", "mean 'c'"),
        ('[classes.c]\n"a {text}" = []', "line 2", "Only a command"),
        ('[commands.c]\n"a {c}" = []', "line 2", "is a command"),
        ('[commands.c]\na = ["a {number}"]', "line 2, commands.c.a[1]", "would lose {number}"),
        ('[commands.c]\n"a {n:number}" = ["b"]', "line 2", "needs {n:number}"),
        ('[commands.c]\n"{number} {number}" = []', "line 2", "Two slots are named"),
        ('[commands.c]\n"x {a:text} {b:text}" = []', "line 2", "free text meet"),
        ('[commands.c]\n"[x] {text}" = []', "line 2", "Require a word"),
        ('[commands.c]\n"x {a b}" = []', "line 2", "Cannot read the slot"),
        ('[commands.c]\n"x {a" = []', "line 2", "character 3 has no partner"),
        ('[commands.c]\n"x [a" = []', "line 2", "not closed"),
        ("[commands.c]\nx = []\n[commands.d]\nX = []", "line 4, commands.d.X", "commands.c.x"),
        ("[classes.c]\na = []\na = []", "line 3 is not valid TOML", "once"),
        ("[classes.c]\n灯 = []", "line 2 is not valid TOML", "quotes"),
        ('fillers = ["a",\n"b"\n\n', "line 2 is not valid TOML", "Unclosed array"),
        (f'[classes.c]\n"x{"[a]" * 7}" = []', "line 2", "over 6 optional"),
        (f'fillers = ["{"a " * 101}"]', "line 1", "limit of 100 words"),
        (f'[classes.c]\nx = ["{"a" * 501}"]', "line 2", "limit of 500"),
        (f"[classes.c0]\nx = []\n{_LAYERS}", "line 67, classes.c33", "32 layers"),
        (f"[commands.c]\n{_TEXTS}", "line 1,002", "1,000 patterns"),
        ("".join(f"classes.c{n}.x = []\n" for n in range(101)), "line 101", "100 classes"),
        (
            "".join(f"classes.c{n}.'{{number}}' = []\n" for n in range(101)),
            "line 101",
            "100 classes",
        ),
        ("a." * 200 + "a = 1", "line 1", "over 100 parts"),
        ("a = " + "[" * 2000, "rules.toml", "too deeply"),
        (f"fillers = {list(range(25))}", "line 1, fillers[20]", "And 5 more"),
    ],
    ids=lambda value: value[:30],
)
def test_a_mistake_is_reported_with_its_place(tmp_path, content, place, cause):
    (tmp_path / "rules.toml").write_text(content, "utf-8")
    with pytest.raises(NormkitError) as error:
        Lexicon.load(tmp_path / "rules.toml")
    assert place in str(error.value)
    assert cause in str(error.value)


def test_a_missing_library_names_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "ahocorasick_rs", None)
    with pytest.raises(NormkitError, match=r"text extra .*pip install"):
        Lexicon(RULES)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Um, a dev, um, please.", "a developer."),
        ("Hi. Um, a, um, b, c", "Hi. a, b, c"),
        ("a dev, see https://a.org/dev.", "a developer, see https://a.org/dev."),
    ],
)
def test_a_filler_takes_its_commas_along_and_a_url_stays_whole(text, expected):
    rules = {"fillers": ["um", "please"], "classes": {"job": {"developer": ["dev"]}}}
    assert Lexicon(rules)(text).text == expected
