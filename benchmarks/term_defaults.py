"""Fit the linker's default weights, on held-out aliases and development splits alone.

python benchmarks/term_defaults.py DATA --cache FOLDER > defaults.json
"""

import argparse
import itertools
import json
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from term_data import ENGLISH, MULTILINGUAL, CachedEncoder, mentions, read

from normkit.terms.inputs import Example, as_examples
from normkit.terms.ranker import Ranker
from normkit.terms.search.arrays import sample
from normkit.terms.search.encoders import Encoder
from normkit.terms.tuning import Split, Trial, hold_out_aliases, run

LABELS = ["prior", "exact", "lexical votes", "dense votes"]
CONTEXT = [f"{view} {kind}context" for view in ("lexical", "dense") for kind in ("", "seen ")]


def some(rows: list, count: int) -> list:
    return [rows[place] for place in sample(len(rows), count)]


def splits(data: Path) -> Iterator[tuple[str, str, str, Split]]:
    """Yield what each split is used for, its name, and its encoder."""
    jobs, diseases = (read(data, name, "vocabulary") for name in ("jobbert", "ncbi_disease"))
    german, danish, english = (
        read(data, f"melo_{name}", "vocabulary")
        for name in ("deu_q_de_c_de", "dnk_q_da_c_da", "deu_q_de_c_en")
    )
    titles = as_examples(read(data, "jobbert", "dev"), {})
    titles = [titles[place] for place in np.random.default_rng(0).permutation(len(titles))]
    yield "ranking", "jobbert dev", ENGLISH, Split(jobs, [], titles[:5000])
    yield "ranking", "English aliases", ENGLISH, hold_out_aliases(jobs)
    yield "ranking", "misspelled aliases", ENGLISH, Split(jobs, [], misspelled(some(jobs, 1000)))
    yield "ranking", "German aliases", MULTILINGUAL, hold_out_aliases(german)
    yield "ranking", "Danish aliases", MULTILINGUAL, hold_out_aliases(danish)
    foreign = [Example(name, (id_,)) for id_, name in some(german, 1500) + some(danish, 1000)]
    yield "ranking", "foreign aliases", MULTILINGUAL, Split(english, [], foreign)

    yield "labels", "jobbert dev, 3,000 labels", ENGLISH, Split(jobs, titles[:3000], titles[-4000:])
    train, dev = (list(dict.fromkeys(as_examples(mentions(data, p), {}))) for p in ("train", "dev"))
    yield "context", "ncbi_disease dev", ENGLISH, Split(diseases, train[:300], dev)

    # Scores must also be right for a plain alias, a text that has no concept, and a short list.
    plain = [Example(name, (id_,)) for id_, name in some(jobs, 2000)]
    unknown = [Example(name, ("",)) for _, name in some(diseases, 600)]
    yield "scores", "aliases and unknown", ENGLISH, Split(jobs, [], plain + unknown)
    for size in 4, 16, 64, 256:
        for draw in range(6 if size < 64 else 2):
            yield "scores", f"{size} concepts", ENGLISH, short_list(jobs, titles, size, draw)


def misspelled(rows: list[tuple[str, str]]) -> list[Example]:
    """Drop, double or swap a letter of each name, and of a long name two."""
    random, examples = np.random.default_rng(0), []
    for id_, name in rows:
        for _ in range(1 + (len(name) > 20)):
            at = random.integers(max(len(name) - 1, 1))
            pair = name[at : at + 2]
            slip = [pair[1:], pair[0] + pair, pair[::-1]][random.integers(3)]
            name = name[:at] + slip + name[at + 2 :]
        examples.append(Example(name, (id_,)))
    return examples


def short_list(jobs: list, titles: list[Example], size: int, draw: int) -> Split:
    """Return a list such as a user keeps, with texts of which a quarter have no concept in it.

    Every other list has preferred names only.
    """
    random = np.random.default_rng([size, draw])
    ids = set(random.choice(sorted({title.ids[0] for title in titles[:2000]}), size, replace=False))
    aliases = [row for row in jobs if row[0] in ids]
    if draw % 2:
        aliases = list(dict(reversed(aliases)).items())
    most = min(4 * size, 150)
    own = [title for title in titles if title.ids[0] in ids][:most]
    own += misspelled(some(aliases, most // 2))
    own += [Example(name, (id_,)) for id_, name in some(aliases, most // 4)]
    foreign = [title for title in titles[draw * 200 :] if title.ids[0] not in ids]
    return Split(aliases, [], own + foreign[: len(own) // 3])


def fit(trials: dict[str, list[Trial]]) -> Ranker:
    """Fit the similarities first, and each optional feature on top of them."""
    pooled = Trial.join(trials["ranking"])
    similarities = set(pooled.found.features) - {"hubness", "exact examples", *LABELS}
    ranker = Ranker({}, {}).fit_ranking(*pooled, free=similarities)
    ranker = ranker.fit_ranking(*pooled, free=["hubness"])
    for use, names in ("labels", LABELS), ("context", CONTEXT):
        ranker = ranker.fit_ranking(*trials[use][0].without("hubness"), free=names)
    return ranker.fit_confidence(
        *(trial.without("hubness") for trial in [pooled, *trials["scores"]])
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--cache", type=Path, required=True)
    options = parser.parse_args()
    encoders = {
        name: Encoder(CachedEncoder(name, options.cache)) for name in (ENGLISH, MULTILINGUAL)
    }
    tasks, shipped = list(splits(options.data)), {}
    for kind in "lexical", "plain", "whitened":
        trials: dict[str, list[Trial]] = {}
        for use, _, model, split in tasks:
            encoder = None if kind == "lexical" else encoders[model]
            trial = run(split, encoder, whitening=kind == "whitened", hubness=True)
            trials.setdefault(use, []).append(trial)
        ranker = fit(trials)
        for task, trial in zip(tasks, itertools.chain(*trials.values()), strict=True):
            if task[0] == "scores":
                continue
            off, on = (
                (t.reciprocal_ranks(ranker) == 1).mean() for t in (trial.without("hubness"), trial)
            )
            print(f"{kind:9}{task[1]:26}acc@1 {off:.1%}, with hubness {on:.1%}", file=sys.stderr)
        shipped[kind] = {
            part: {name: round(weight, 2) for name, weight in sorted(weights.items())}
            for part, weights in vars(ranker).items()
        }
    print(json.dumps(shipped, indent=2))


if __name__ == "__main__":
    main()
