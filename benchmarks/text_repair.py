"""Run ``Clean`` on ftfy's own test cases, and count those that it repairs, spares and spoils."""

import argparse
import json
import unicodedata
from collections import Counter
from pathlib import Path

import ftfy

from normkit.text import Clean


def plain(text: str) -> str:
    """Do what Clean does besides repairing."""
    return " ".join(unicodedata.normalize("NFC", text).split())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", type=Path, help="python-ftfy's folder tests/test-cases")
    clean, counts = Clean(), Counter[str]()
    for path in sorted(parser.parse_args().cases.glob("*.json")):
        for case in json.loads(path.read_text("utf-8")):
            # Beyond "fixed-encoding", ftfy straightens quotes and removes terminal escapes.
            rights = [case.get("fixed-encoding", case["fixed"]), case["fixed"]]
            found = plain(clean(case["original"]).text)
            kind = "sound" if rights[0] == case["original"] else "garbled"
            kind = kind if case["expect"] == "pass" else "known to fail in ftfy"
            is_right = found in map(plain, rights)
            counts[f"{kind}: {'right' if is_right else 'wrong'}"] += 1
            if not is_right and case["expect"] == "pass":
                print(f"{case['label']}: {found!r}, where ftfy has {rights[0]!r}")
    print(f"ftfy {ftfy.__version__}", *(f"{n:4} {k}" for k, n in sorted(counts.items())), sep="\n")


if __name__ == "__main__":
    main()
