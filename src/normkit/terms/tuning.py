"""Choosing a linker's steps and weights on texts that were held out of its index."""

import dataclasses
import functools
import json
from collections.abc import Iterator, Sequence
from importlib import resources
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from normkit.report.terminal import Progress
from normkit.terms.inputs import Example, key_of
from normkit.terms.ranker import Ranker
from normkit.terms.search.arrays import Flags, Floats, sample
from normkit.terms.search.encoders import Encoder
from normkit.terms.search.index import Candidates, Index
from normkit.terms.search.lexical import NgramView

Aliases: TypeAlias = Sequence[tuple[str, str]]
Switch: TypeAlias = bool | Literal["auto"]

_FOLDS = 5
_MIN_EXAMPLES = 30  # to fit weights on
_MIN_HELD_OUT = 200  # held-out texts, to turn a step on
_MAX_HELD_EXAMPLES = 10_000
_MAX_HELD_ALIASES = 2_000
_MAX_ALIASES = 150_000  # in the indexes that are built only to try things
_VARIANT_COSINE = 0.55  # the lexical cosine from which two aliases are spellings of one name


class Split(NamedTuple):
    """What to index, and what to ask it."""

    aliases: Aliases
    examples: Sequence[Example]
    held: Sequence[Example]


class Trial(NamedTuple):
    found: Candidates
    right: Flags

    def without(self, feature: str) -> "Trial":
        features = {name: x for name, x in self.found.features.items() if name != feature}
        return Trial(dataclasses.replace(self.found, features=features), self.right)

    def reciprocal_ranks(self, ranker: Ranker) -> Floats:
        ranked = np.take_along_axis(self.right, ranker.rank(self.found)[0], 1)
        return ranked.any(axis=1) / (1 + ranked.argmax(axis=1))

    @classmethod
    def join(cls, trials: Sequence["Trial"]) -> "Trial":
        found, right = zip(*trials, strict=True)
        return cls(Candidates.join(found), np.concatenate(right))


@functools.cache
def default_ranker(*, dense: bool, whitening: bool) -> Ranker:
    """Return the shipped weights, which ``benchmarks/term_defaults.py`` fits."""
    shipped = json.loads(resources.files(__package__).joinpath("defaults.json").read_bytes())
    return Ranker(**shipped["whitened" if whitening else "plain" if dense else "lexical"])


def run(split: Split, encoder: Encoder | None, *, whitening: bool, hubness: bool) -> Trial:
    """Index one side of a split, and look up the other."""
    index = Index.build(
        split.aliases, split.examples, encoder, whitening=whitening, hubness=hubness
    )
    found = index.search([index.query(example.text, example.context) for example in split.held])
    right = [
        [index.entries.ids[concept] in example.ids for concept in concepts]
        for example, concepts in zip(split.held, found.concepts.tolist(), strict=True)
    ]
    return Trial(found, np.array(right))


def hold_out_examples(aliases: Aliases, examples: Sequence[Example]) -> Iterator[Split]:
    """Yield folds. Mentions from one document stay together, as they would give each other away."""
    groups: dict[object, int] = {}
    members = [
        groups.setdefault(e.context if e.text in e.context else row, len(groups))
        for row, e in enumerate(examples)
    ]
    if len(groups) < _FOLDS:
        members = list(range(len(examples)))
    folds = np.random.default_rng(0).permutation(max(members) + 1)[members] % _FOLDS
    asked = 0
    for fold in range(_FOLDS):
        held = np.flatnonzero(folds == fold)
        held = held[sample(len(held), _MAX_HELD_EXAMPLES)].tolist()
        kept = np.flatnonzero(folds != fold).tolist()
        yield Split(aliases, [examples[row] for row in kept], [examples[row] for row in held])
        if (asked := asked + len(held)) >= _MAX_HELD_EXAMPLES:
            return


def hold_out_aliases(aliases: Aliases, examples: Sequence[Example] = ()) -> Split:
    """Hold out one alias from each of many concepts.

    Two times in three its other spellings go with it, or most lookups would be too easy to tell
    one setting from another.
    """
    names: dict[str, list[str]] = {}
    owners: dict[str, list[str]] = {}
    for id_, key in dict.fromkeys((id_, key_of(name)) for id_, name in aliases):
        names.setdefault(id_, []).append(key)
        owners.setdefault(key, []).append(id_)
    ids = [id_ for id_, keys in names.items() if len(keys) > 1]
    ids = [ids[place] for place in sample(len(ids), _MAX_HELD_ALIASES)]
    if not ids:
        return Split(aliases, examples, [])
    texts = [key for id_ in ids for key in names[id_]]
    vectors = NgramView(texts).embed(texts)
    random, start = np.random.default_rng(0), 0
    held, gone = [], set()
    for id_ in ids:
        keys = names[id_]
        rows, start = vectors[start : start + len(keys)], start + len(keys)
        chosen = random.integers(len(keys))
        variants = rows @ rows[[chosen]].toarray()[0] > (
            _VARIANT_COSINE if random.random() < 2 / 3 else 0.999
        )
        variants[chosen] = True
        if not variants.all():
            held.append(Example(keys[chosen], tuple(owners[keys[chosen]])))
            gone |= {(id_, keys[place]) for place in np.flatnonzero(variants)}
    return Split([row for row in aliases if (row[0], key_of(row[1])) not in gone], examples, held)


@dataclasses.dataclass
class Tuning:
    """What was chosen, and sentences that say why."""

    steps: dict[str, bool]
    ranker: Ranker
    choices: list[str]


def tune(
    aliases: Aliases,
    examples: Sequence[Example],
    encoder: Encoder | None,
    asked: dict[str, Switch],
    *,
    progress: bool,
) -> Tuning:
    """Decide the steps that are ``"auto"``, and fit the ranker if there are enough examples."""
    steps = {step: switch is True for step, switch in asked.items()}
    undecided = [step for step in asked if asked[step] == "auto" and encoder is not None]
    choices = [
        f"{step.capitalize()} is {'on' if steps[step] else 'off'}, as asked."
        for step in asked
        if step not in undecided and encoder is not None
    ]
    learning = len(examples) >= _MIN_EXAMPLES
    if not undecided and not learning:
        return Tuning(steps, _start(encoder, steps), [*choices, _UNFITTED])

    fewer = _fewer_aliases(aliases, examples)
    if len(fewer) < len(aliases):
        choices.append(
            f"Trials ran on {len(fewer):,} of the {len(aliases):,} aliases, so scores that were "
            "calibrated in them may be too high."
        )
    splits = {"examples": list(hold_out_examples(fewer, examples)) if learning else []}
    validation = "examples" if len(examples) >= _MIN_HELD_OUT else "aliases"
    if undecided and validation == "aliases":
        splits["aliases"] = [hold_out_aliases(fewer, examples)]

    with Progress(None, visible=progress) as bar:

        @functools.cache
        def trial_of(kind: str, whitening: bool) -> Trial:
            trials = []
            for number, split in enumerate(splits[kind], 1):
                bar.update(0, f"Trying held-out {kind}, part {number} of {len(splits[kind])}")
                hubness = asked["hubness"] is not False
                trials.append(run(split, encoder, whitening=whitening, hubness=hubness))
            return Trial.join(trials)

        def attempt(kind: str, steps: dict[str, bool]) -> tuple[Trial, Ranker]:
            trial, ranker = trial_of(kind, steps["whitening"]), _start(encoder, steps)
            trial = trial if steps["hubness"] else trial.without("hubness")
            return trial, ranker.fit_ranking(*trial) if kind == "examples" else ranker

        for step in undecided:
            if sum(len(split.held) for split in splits[validation]) < _MIN_HELD_OUT:
                choices.append(f"{step.capitalize()} is off: too few texts to hold out and try it.")
                continue
            off, on = (
                Trial.reciprocal_ranks(*attempt(validation, steps | {step: s}))
                for s in (False, True)
            )
            error = (on - off).std() / np.sqrt(len(on))
            steps[step] = bool((on - off).mean() > error)
            choices.append(
                f"{step.capitalize()} is {'on' if steps[step] else 'off'}: on {len(on):,} held-out "
                f"{validation}, MRR is {on.mean():.3f} with it and {off.mean():.3f} without "
                f"(standard error {error:.3f})."
            )
        if not learning:
            return Tuning(steps, _start(encoder, steps), [*choices, _UNFITTED])
        trial, ranker = attempt("examples", steps)
    choices.append(
        f"Weights and scores were fitted on {len(trial.right):,} held-out examples, of which "
        f"{(trial.reciprocal_ranks(ranker) == 1).mean():.1%} are linked rightly."
    )
    return Tuning(steps, ranker.fit_confidence(trial), choices)


_UNFITTED = (
    f"Weights are the defaults, so scores are only roughly calibrated. {_MIN_EXAMPLES} labelled "
    "examples or more would fit both to your data."
)


def _start(encoder: Encoder | None, steps: dict[str, bool]) -> Ranker:
    return default_ranker(dense=encoder is not None, whitening=steps["whitening"])


def _fewer_aliases(aliases: Aliases, examples: Sequence[Example]) -> Aliases:
    """Cut a large vocabulary down to the examples' concepts and a sample of the others."""
    if len(aliases) <= _MAX_ALIASES:
        return aliases
    ids = list(dict.fromkeys(id_ for id_, _ in aliases))
    kept = {ids[place] for place in sample(len(ids), 1 + len(ids) * _MAX_ALIASES // len(aliases))}
    kept.update(id_ for example in examples for id_ in example.ids)
    return [row for row in aliases if row[0] in kept]
