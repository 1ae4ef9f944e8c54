"""Running a text pipeline ahead of linking, on both sides of the comparison."""

import functools
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from normkit.errors import InputError, OptionError
from normkit.tables.decoding import Encoding
from normkit.terms.inputs import as_text, key_of
from normkit.text import Step, load_pipeline

_CACHED_TERMS = 100_000
_CACHED_CHARACTERS = 200


class Preparer:
    """A pipeline, its file or None, as a function from a term to the text that is linked."""

    def __init__(
        self, pipeline: Step | str | os.PathLike[str] | None, encoding: Encoding = None
    ) -> None:
        if isinstance(pipeline, str | os.PathLike):
            pipeline = load_pipeline(pipeline, encoding=encoding)
        if not isinstance(pipeline, Step | None):
            raise OptionError(f"pipeline is a file or a Step, not {type(pipeline).__name__}.")
        self.files: Sequence[Path] = getattr(pipeline, "files", ())
        self._step = pipeline
        self._cached = functools.lru_cache(_CACHED_TERMS)(self._prepare)

    def __call__(self, term: str) -> str:
        if self._step is None or not term:
            return term
        return self._cached(term) if len(term) <= _CACHED_CHARACTERS else self._prepare(term)

    def aliases(self, rows: list[tuple[str, str]]) -> list[tuple[str, str]]:
        """Add each alias as the pipeline writes it, after the originals, which name the matches.

        A form that is an alias already is not added, so that no concept takes another's name.
        """
        if self._step is None:
            return rows
        taken = {key_of(name) for _, name in rows}
        forms = dict.fromkeys((id_, self(name)) for id_, name in rows)
        return rows + [(id_, form) for id_, form in forms if key_of(form) not in taken]

    def examples(self, rows: Iterable[tuple[str, str, str]]) -> Iterator[tuple[str, str, str]]:
        return ((self(text), id_, context) for text, id_, context in rows)

    def _prepare(self, term: str) -> str:
        assert self._step is not None
        try:
            return as_text(self._step(term).text) or term  # it may be nothing but fillers
        except InputError as error:
            raise InputError(f"The pipeline refuses the term {term!r:.60}: {error}") from None
