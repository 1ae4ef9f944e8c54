"""``link_frame``: a pandas or Polars frame again, with the match of each row."""

import warnings
from typing import Any

from normkit._exports import shows_options_of
from normkit.errors import OptionError
from normkit.tables.frames import read_frame, write_frame
from normkit.tables.layout import Notify
from normkit.terms.columns import match_cells, match_columns, term_column
from normkit.terms.inputs import Source, query_in
from normkit.terms.link_file import LookupCache
from normkit.terms.linker import Linker


@shows_options_of(Linker)
def link_frame(
    frame: Any,
    *,
    vocabulary: Source | Linker,
    column: str | None = None,
    context: str | None = None,
    k: int = 1,
    threshold: float | None = None,
    parts: bool = False,
    prefix: str = "match",
    notify: Notify = warnings.warn,
    **options: Any,
) -> Any:
    """Return a copy of a frame with the columns ``match_id``, ``match_name`` and ``match_score``.

    Args:
        frame: A pandas or Polars DataFrame. The result has its columns, dtypes and index.
        vocabulary: Whatever :class:`Linker` takes, such as a file or a frame; or a linker.
        column: The column to link. Without it, the one that stands out.
        context: A column with the text around each term, or its skills.
        k: How many matches to add. The second is ``match_id_2`` and so on.
        threshold: Matches that score below it are left out.
        parts: Add a column with the ids of a composite's parts.
        prefix: What the new columns' names start with.
        notify: Is told which column stood out.
        options: For :class:`Linker`: ``examples``, ``encoder``, ``progress`` and the rest.
    """
    if isinstance(vocabulary, Linker) and options:
        raise OptionError(f"The linker is already built. Give {', '.join(options)} to Linker.")
    table = read_frame(frame)
    context_at = None if context is None else table.index(str(context))
    text_at = term_column(table, None if column is None else str(column), {context_at}, notify)
    added = match_columns(table, prefix, k, parts=parts)
    linker = vocabulary if isinstance(vocabulary, Linker) else Linker(vocabulary, **options)
    found = LookupCache(linker, k, threshold)([query_in(row, text_at, context_at) for row in table])
    rows = (
        row + match_cells(matches, k, parts=parts)
        for row, matches in zip(table, found, strict=True)
    )
    return write_frame(frame, table, [*table.columns, *added], rows)
