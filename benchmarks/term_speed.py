"""How fast the linker is: on jobbert beside scikit-learn, or on a million made-up aliases.

python benchmarks/term_speed.py jobbert DATA [--split dev]
python benchmarks/term_speed.py million DATA [--aliases N] [--dense]
"""

import argparse
import contextlib
import resource
import tempfile
import time
import zlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from scipy import sparse
from term_data import read

from normkit.terms import Linker
from normkit.terms.search import dense


@contextlib.contextmanager
def timed(name: str) -> Iterator[None]:
    wall, cpu = time.perf_counter(), time.process_time()
    yield
    wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    print(f"{name}: {wall:.2f} s ({cpu:.2f} CPU s)", flush=True)


def jobbert(options: argparse.Namespace) -> None:
    """Index, and find each title's best concept. The baseline stops at the nearest alias."""
    from sklearn.feature_extraction.text import TfidfVectorizer

    vocabulary = read(options.data, "jobbert", "vocabulary")
    texts = [text for text, _ in read(options.data, "jobbert", options.split)]
    for _ in range(3):
        with timed("scikit-learn"):
            tfidf = TfidfVectorizer(analyzer="char_wb", ngram_range=(2, 4), sublinear_tf=True)
            aliases = tfidf.fit_transform([name for _, name in vocabulary]).T.tocsr()
            queries = tfidf.transform(dict.fromkeys(text.lower() for text in texts))
            for start in range(0, queries.shape[0], 256):
                (queries[start : start + 256] @ aliases).toarray().argmax(axis=1)
        with timed("normkit"):
            Linker(vocabulary, encoder=None, progress=False).link(texts)


class RandomWords:
    """Stands in for an encoder, so that its cost is left out: a sum of random word vectors."""

    def __init__(self) -> None:
        self.table = np.random.default_rng(0).standard_normal((1 << 16, 384), np.float32)

    def encode(self, texts: list[str]) -> np.ndarray:
        words = [[zlib.crc32(word[:5].encode()) % (1 << 16) for word in t.split()] for t in texts]
        columns, ends = np.concatenate(words), np.cumsum([0, *map(len, words)])
        ones = np.ones(len(columns), np.float32)
        return sparse.csr_array((ones, columns, ends), (len(texts), 1 << 16)) @ self.table


def million(options: argparse.Namespace) -> None:
    """Make concepts of five aliases from real names, each with a made-up word of its own."""
    random = np.random.default_rng(0)
    sets = "jobbert", "ncbi_disease", "melo_deu_q_de_c_de"
    names = [name for set_ in sets for _, name in read(options.data, set_, "vocabulary")]
    count = options.aliases // 5
    letters = random.choice(list("abcdefghiklmnoprstuvy"), (count, 7))
    firsts = random.integers(len(names) - 5, size=count)
    vocabulary = [
        (str(id_), f"{names[first + step]} {word}")
        for id_, (first, word) in enumerate(zip(firsts, map("".join, letters), strict=True))
        for step in range(5)
    ]
    asked = [vocabulary[row] for row in random.integers(len(vocabulary), size=1000)]
    typos = [(name[:2] + name[3:-1], id_) for id_, name in asked]
    encoder = RandomWords() if options.dense else None
    with timed(f"build on {len(vocabulary):,} aliases"):
        linker = Linker(vocabulary, encoder=encoder, progress=False)
    with timed("first text"):
        linker.link(["nurse"])
    with timed("1,000 aliases with two letters missing"):
        print(linker.evaluate(typos))
    if options.dense:
        dense.APPROXIMATE_FROM = len(vocabulary) + 1
        with timed("the same without faiss"):
            print(linker.evaluate(typos))
    with tempfile.TemporaryDirectory() as folder:
        with timed("save"):
            linker.save(folder)
        del linker
        with timed("load"):
            Linker.load(folder, encoder=encoder)
    print(f"peak memory: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20:.1f} GB")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["jobbert", "million"])
    parser.add_argument("data", type=Path)
    parser.add_argument("--split", default="test")
    parser.add_argument("--aliases", type=int, default=1_000_000)
    parser.add_argument("--dense", action="store_true")
    arguments = parser.parse_args()
    {"jobbert": jobbert, "million": million}[arguments.what](arguments)
