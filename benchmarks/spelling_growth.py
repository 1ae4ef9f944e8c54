# ruff: noqa: RUF001
"""How the time of SpellOut and FoldScript grows on repetitive input.

    python benchmarks/spelling_growth.py

Each piece is repeated to two lengths, eight times apart. Linear time gives a ratio near 8, and
quadratic time one near 64.
"""

import gc
import time

from normkit.text import FoldScript, SpellOut, Step

SHORT, FACTOR = 4_000, 8
NUMBERS = [
    *(
        "1",
        "0",
        "1 ",
        "1,",
        ",000",
        "000 ",
        "1.",
        "1. ",
        "1-",
        "1 - ",
        "7-5, ",
        "1/",
        "1:",
        "1–",
        "(1",
        "1)",
    ),
    *(
        "(",
        ".",
        " ",
        "-",
        "—",
        "1—",
        "$",
        "$1 ",
        "1% ",
        "1 km ",
        "a",
        "a-",
        "a@",
        "a\u0301",
        "\u0301",
    ),
    *("Dr. ", "prof. ", "May 1 ", "1 p.m. ", "2024 m. ", "nuo 5 ", "5-asis ", "1\n", "\n"),
]
LETTERS = ["ي", "ـ", "\u0654\u0650", "ي\u0654", "\u200c", "ه\u200c", "ﷺ", "ﻙـ", "ሐ"]


def seconds(step: Step, piece: str, length: int) -> float:
    text = "1 ه" + piece * (length // len(piece)) + "x"
    runs = []
    for _ in range(3):
        started = time.process_time()
        step(text)
        runs.append(time.process_time() - started)
    return min(runs)


def main() -> None:
    gc.disable()  # as timeit does
    steps = [(SpellOut(language), NUMBERS) for language in ("en", "lt")]
    steps += [(FoldScript(language), LETTERS) for language in ("ckb", "am")]
    for step, pieces in steps:
        times = {
            piece: (seconds(step, piece, SHORT), seconds(step, piece, SHORT * FACTOR))
            for piece in pieces
        }
        steepest = max(times, key=lambda piece: times[piece][1] / times[piece][0])
        slowest = max(times, key=lambda piece: times[piece][1])
        print(
            f"{type(step).__name__}({step.language!r}), {len(pieces)} pieces: "
            f"largest ratio {times[steepest][1] / times[steepest][0]:.1f} ({steepest!a}); slowest "
            f"{times[slowest][1] / SHORT / FACTOR * 1e6:.1f} microseconds a character ({slowest!a})"
        )


if __name__ == "__main__":
    main()
