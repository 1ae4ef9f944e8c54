"""What normalizing a table came to."""

import functools
from collections import Counter
from dataclasses import dataclass, field

from normkit.report.table import Table, shortened
from normkit.report.terminal import Section, sections_to_text
from normkit.text.values.cells import tidied
from normkit.text.values.columns import ColumnStep

_EXAMPLES = 3
_LISTED_COLUMNS = 200
_cut = functools.partial(shortened, longest=40)


@dataclass
class ColumnSummary:
    """A column's name, the step that was fitted to it, and what became of its cells.

    Attributes:
        name: As the input has it. ``new_name`` is the output's, which may have gained a unit.
        changed: How many cells each rule changed.
        left: How many cells could not be read or matched, and were left alone.
        examples: The first few distinct texts of those, each with its row.
    """

    name: str
    step: ColumnStep
    new_name: str
    changed: Counter[str] = field(default_factory=Counter)
    left: int = 0
    examples: dict[str, int] = field(default_factory=dict)

    def _leave(self, text: str, row: int, count: int) -> None:
        self.left += count
        if len(self.examples) < _EXAMPLES:
            self.examples.setdefault(_cut(text), row)

    def _remarks(self) -> list[str]:
        remarks = list(self.step.notes)
        if self.left:
            cells = ", ".join(f"{text!r} in row {row:,}" for text, row in self.examples.items())
            what = f"not read as a {self.step.kind}"
            if self.step._settings.linker:
                what = "no sure match"
            elif all(self.step._profile.missing[tidied(text) or ""] for text in self.examples):
                what = "may be blank or say more; see --blank"
            remarks.append(f"{self.left:,} left alone ({what}): {cells}.")
        if self.step.problem:
            remarks.append(f"left unchanged, as {self.step.problem}")
        return [f"{_cut(self.name)!r}: {remark}" for remark in remarks]


@dataclass
class Summary:
    """What normalizing a table came to. It prints as the command's report.

    Rows are numbered as the lines of a text file or the rows of a sheet are.

    Attributes:
        columns: One for each of the input's columns, in order.
        rows: How many rows were written.
        totals: The cells of each row that was set aside, by its number.
        notes: Sentences about the table, such as rows that might have been totals and were kept.
    """

    columns: list[ColumnSummary]
    rows: int = 0
    totals: dict[int, list[str]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        return sections_to_text(sections(self))


def remarks(summary: Summary) -> list[str]:
    """Return what the user should know beyond the counts, a sentence or two each."""
    totals = [
        f"Row {number:,} holds totals and was set aside: "
        + " | ".join(map(_cut, filter(None, cells)))
        for number, cells in summary.totals.items()
    ]
    return [
        *(line for column in summary.columns for line in column._remarks()),
        *totals,
        *summary.notes,
    ]


def sections(summary: Summary) -> list[Section]:
    """Return the report's lines and tables."""
    rows = [
        [
            _cut(column.new_name),
            column.step.kind,
            "undecided" if column.step.problem else ", ".join(column.step.reading),
            f"{column.changed.total():,}",
            f"{column.left:,}",
        ]
        for column in summary.columns[:_LISTED_COLUMNS]
    ]
    unlisted = len(summary.columns) - len(rows)
    changed = sum(column.changed.total() for column in summary.columns)
    return [
        Table(["column", "kind", "read as", "changed", "left"], rows, numeric=(3, 4)),
        *[f"And {unlisted:,} more columns."] * bool(unlisted),
        *remarks(summary),
        f"Rows written: {summary.rows:,}. Cells changed: {changed:,}.",
    ]
