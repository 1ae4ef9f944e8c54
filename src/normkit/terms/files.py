"""Vocabularies and labelled examples from files."""

import os
import re
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

from normkit.errors import FileError
from normkit.tables.cells import Row, cell_text
from normkit.tables.decoding import Encoding
from normkit.tables.layout import Notify
from normkit.tables.reading import read_table
from normkit.tables.table import TableFile
from normkit.terms.columns import cell_term

File: TypeAlias = str | os.PathLike[str]


_VOCABULARY_HEADERS = (("id", "name"), ("conceptUri", "preferredLabel"))
_ESCO_LISTS = ("altLabels", "hiddenLabels")
_ESCO_BREAK = re.compile(r"[\r\n]| \| ")


def read_vocabulary(
    path: File, *, encoding: Encoding = None, notify: Notify = warnings.warn
) -> list[tuple[str, str]]:
    """Return a vocabulary file's ``(id, name)`` rows, one for each alias.

    The file has the columns ``id`` and ``name``, or is ESCO's CSV download: ``conceptUri``,
    ``preferredLabel``, and ``altLabels`` and ``hiddenLabels`` with one alias a line. In a
    list of names alone, as plain lines or the one column ``name``, each is its own id.
    """
    table = read_table(path, expected=_VOCABULARY_HEADERS, encoding=encoding, notify=notify)
    if len(table.columns) > 1:
        id_at, name_at = _find_pair(table, _VOCABULARY_HEADERS, "a vocabulary")
    elif 0 in (table.find("name"), table.find("text")):
        id_at = name_at = 0
    else:  # its first row may be a title or a name
        raise FileError(
            f"{table.name} has one column, which starts with {table.columns[0].name!r:.80}. Give "
            "a list of names the header 'name', or give the columns id and name."
        )
    lists = [index for name in _ESCO_LISTS if (index := table.find(name)) is not None]
    aliases: list[tuple[str, str]] = []
    nameless = []
    for number, row in table.numbered():
        id_ = cell_term(row[id_at]) if id_at == name_at else _cell_id(row[id_at])
        names = list(row[name_at]) if isinstance(row[name_at], list) else [row[name_at]]
        names += [name for index in lists for name in _ESCO_BREAK.split(cell_text(row[index]))]
        names = list(filter(None, map(cell_term, names)))
        if names and not id_:
            raise FileError(
                f"{table.place(number)} has the name {names[0]!r:.80} and no id. "
                "Give every row its id, or remove the row."
            )
        if id_ and not names:
            nameless.append(number)
        aliases += [(id_, name) for name in names]
    if not aliases:
        raise FileError(f"{table.name} has no names. Give it a row for each id and alias.")
    if nameless:
        first = table.place(nameless[0])
        notify(f"Rows without a name were left out: {len(nameless):,}, of which {first} is first.")
    return aliases


def read_examples(
    path: File,
    *,
    texts: Sequence[str] = (),
    ids: Sequence[str] = (),
    contexts: Sequence[str] = (),
    encoding: Encoding = None,
    notify: Notify = warnings.warn,
) -> list[tuple[str, str, str]]:
    """Return a file's labelled ``(text, id, context)`` rows, without those that lack text or id.

    The columns are ``text``, ``id`` and optionally ``context``, or else one of the names in
    ``texts``, ``ids`` and ``contexts``. Several right ids are joined by ``|``.
    """
    # Beside a gold column, "id" is the row's own number, so the given names come first.
    headers = [(text, id_) for id_ in (*ids, "id") for text in ("text", *texts)]
    table = read_table(path, expected=headers, encoding=encoding, notify=notify)
    text_at, id_at = _find_pair(table, headers, "a file of examples", shown=("text", "id"))
    context_at = next((i for i in map(table.find, (*contexts, "context")) if i is not None), None)
    examples = [row for row in labelled_rows(table, text_at, id_at, context_at) if row[0]]
    if not examples:
        raise FileError(f"{table.name} has no row with both a text and an id. Label some rows.")
    return examples


def _cell_id(cell: Any) -> str:
    if isinstance(cell, list):
        return "|".join(map(_cell_id, cell))
    return cell.strip() if isinstance(cell, str) else cell_term(cell)


def query_in(row: Row, text_at: int, context_at: int | None) -> tuple[str, str]:
    return cell_term(row[text_at]), "" if context_at is None else cell_term(row[context_at])


def labelled_rows(
    table: TableFile, text_at: int, id_at: int, context_at: int | None
) -> Iterator[tuple[str, str, str]]:
    for row in table:
        if id_ := _cell_id(row[id_at]):
            text, context = query_in(row, text_at, context_at)
            yield text, id_, context


def _find_pair(
    table: TableFile, headers: Sequence[tuple[str, str]], what: str, shown: Sequence[str] = ()
) -> tuple[int, int]:
    for names in headers:
        first, second = map(table.find, names)
        if first is not None and second is not None and first != second:
            return first, second
    raise FileError(
        f"{table.name} is not {what}, which has the columns {' and '.join(shown or headers[0])}. "
        f"{table.list_columns()} Name two of them so in its header."
    )
