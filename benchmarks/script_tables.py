"""Compare FoldScript's Perso-Arabic letters with CLDR's alphabets and with Nisaba's rules.

pip install pyicu-wheels
python benchmarks/script_tables.py NISABA/nisaba/scripts/abjad_alphabet/data/Arab
"""

import argparse
import re
from pathlib import Path

import icu

from normkit.text import FoldScript
from normkit.text.scripts.alphabets import ALPHABETS
from normkit.text.scripts.folding import folded_letters


def named(pairs: set[tuple[str, str]]) -> str:
    return " ".join(f"{ord(old):04X}>{ord(new):04X}" for old, new in sorted(pairs)) or "none"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("nisaba", type=Path)
    folder = parser.parse_args().nisaba
    for language, alphabet in ALPHABETS.items():
        fold, ours = FoldScript(language), set(folded_letters(language).items())
        changed = [each for each in icu.LocaleData(language).getExemplarSet() if fold(each).edits]
        native = icu.NumberingSystem.createInstance(icu.Locale(f"{language}@numbers=native"))
        rules = "".join(path.read_text("utf-8") for path in (folder / language).glob("*.textproto"))
        pairs = re.findall(r'\braw: "([^"]+)"[^}]*?to_raw: "([^"]+)"', re.sub("#.*", "", rules))
        theirs = {(old, new) for old, new in pairs if len(old) == len(new) == 1}
        print(
            f"{language}: CLDR's letters changed: {len(changed)}; its digits: "
            f"{native.getDescription() == alphabet.digits}; as Nisaba: {len(ours & theirs)}\n"
            f"  only ours: {named(ours - theirs)}\n  only Nisaba's: {named(theirs - ours)}"
        )


if __name__ == "__main__":
    main()
