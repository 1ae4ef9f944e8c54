"""A made-up vocabulary, and an encoder that needs no model."""

import zlib

import numpy as np

JOBS = {
    "007": ["Cook", "chef", "kitchen hand"],
    "NA": ["Nurse", "ward sister"],
    "3": ["Software developer", "programmer"],
    "4": ["Lorry driver", "trucker"],
}


class WordVectors:
    """A text is the sum of its words' random vectors. Synonyms share one."""

    def __init__(self, synonyms=(), *, width=24, seed=0):
        self.synonyms, self.width, self.seed = dict(synonyms), width, seed
        self.asked = []

    def vector(self, word):
        code = zlib.crc32(self.synonyms.get(word, word).encode())
        return np.random.default_rng([self.seed, code]).standard_normal(self.width)

    def encode(self, texts):
        self.asked += texts
        return np.array([sum(map(self.vector, text.split())) for text in texts])


def made_up_words(count, seed=0):
    letters = np.random.default_rng(seed).choice(list("abdegiklmnoprstu"), (count, 6))
    return ["".join(word) for word in letters]


def made_up_vocabulary(concepts, aliases=3):
    """Each alias has its concept's own word, and one of twenty that many concepts share."""
    random, common = np.random.default_rng(1), made_up_words(20, seed=1)
    return [
        (str(id_), f"{word} {shared}")
        for id_, word in enumerate(made_up_words(concepts))
        for shared in random.choice(common, aliases, replace=False)
    ]


def garbled(vocabulary, count, seed):
    """Return labelled rows: aliases with anything from none to most of their letters replaced."""
    random, rows = np.random.default_rng(seed), []
    for place in random.integers(len(vocabulary), size=count):
        id_, name = vocabulary[place]
        lost = random.random(len(name)) < random.uniform(0, 0.7)
        noise = random.choice(list("abdegiklmnoprstu"), len(name))
        rows.append(("".join(np.where(lost, noise, list(name))), id_))
    return rows
