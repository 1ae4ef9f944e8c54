"""A table's passes: profile its columns, check its last rows, and rewrite it."""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias

from normkit.report.terminal import Progress
from normkit.tables.cells import Column, Row, batched
from normkit.tables.jsonl import Record
from normkit.tables.table import TableFile
from normkit.text.values import headers, totals
from normkit.text.values.cells import Cell, as_cell
from normkit.text.values.columns import ColumnStep, Outcome
from normkit.text.values.fitting import step_for
from normkit.text.values.profile import Profile
from normkit.text.values.reshaping import lies_on_its_side
from normkit.text.values.settings import Settings, with_defaults
from normkit.text.values.storing import TYPED_SUFFIXES, StoredTypes, stored
from normkit.text.values.summary import ColumnSummary, Summary
from normkit.text.values.temporal import YearColumn, dated

_Change: TypeAlias = tuple[int, int, str, str, str]  # row, column, old, new, rule

_BATCH_ROWS = 4096
_MOST_YEAR_COLUMNS = 5


class _Batch(NamedTuple):
    """Some rows, by column. A column's repeated cells are read once a batch."""

    numbers: Sequence[int]
    originals: Sequence[Sequence[Any]]
    cells: Sequence[Sequence[Cell]]


class Rewriting:
    """Making one profiles the table and decides. ``rows`` then yields the new table."""

    def __init__(
        self,
        table: TableFile,
        defaults: Settings,
        own: Mapping[int, Settings],
        totals_rule: str,
        progress: Progress,
        *,
        keep_names: bool,
    ) -> None:
        self._table, self._progress = table, progress
        self._own = [own.get(index, Settings()) for index in range(len(table.columns))]
        self._profiles = [
            Profile(column.name, with_defaults(settings, defaults))
            for column, settings in zip(table.columns, self._own, strict=True)
        ]
        self._years: dict[int, int] = {}  # for a column of short dates, that of their years
        self.summary = Summary([])
        last = [] if totals_rule == "keep" else self._labelled_end(totals_rule)
        self._length = len(table) - len(last)
        for batch in self._batches("Profiling"):
            for profile, cells in zip(self._profiles, batch.cells, strict=True):
                for cell, count in Counter(cells).items():
                    profile.add(cell, count)
        if last:
            self._set_aside(last, forced=totals_rule == "drop")
        self._find_years()
        self._steps = self._decide()
        self._name_columns(keep_names)
        self._split = [index for index in range(len(self._steps)) if self._has_ends(index)]
        if lies_on_its_side(table):
            self.summary.notes.append(
                "Each row is of one kind and the columns are not, so the table may lie on its "
                "side. Pass --transpose always to turn it."
            )

    def columns(self, suffix: str) -> list[Column]:
        """Return the new table's columns. Parquet needs their types first, which takes a pass."""
        names = [column.new_name for column in self.summary.columns]
        columns = [
            column if column.name == name else replace(column, name=name)
            for column, name in zip(self._table.columns, names, strict=True)
        ]
        columns += [Column(name) for index in self._split for name in _end_names(names[index])]
        if suffix != ".parquet":
            return columns
        types = [StoredTypes() for _ in columns]
        for batch in self._batches("Choosing types"):
            values = self._stored(batch, self._outcomes(batch), suffix)
            for found, new, old in itertools.zip_longest(types, values, batch.originals):
                found.add(new, old or ())
        return [found.column(column) for found, column in zip(types, columns, strict=True)]

    def rows(self, suffix: str, record: Record | None) -> Iterator[Row]:
        """Yield the rows for a file with this suffix, and fill in the summary."""
        for index, column in enumerate(self.summary.columns):
            if column.new_name != column.name:
                renamed = (self._table.header_row, index, column.name, column.new_name, "header")
                self._record([renamed], record)
        for batch in self._batches("Writing"):
            outcomes = self._outcomes(batch)
            self._count(batch, outcomes)
            self._record(sorted(self._changes(batch, outcomes)) if record else (), record)
            yield from map(list, zip(*self._stored(batch, outcomes, suffix), strict=True))
        for number, cells in self.summary.totals.items():
            removed = [(number, at, text, "", "totals") for at, text in enumerate(cells) if text]
            self._record(removed, record)

    def _batches(self, task: str) -> Iterator[_Batch]:
        numbered = itertools.islice(self._table.numbered(), self._length)
        done = 0
        for rows in batched(([number, *row] for number, row in numbered), _BATCH_ROWS):
            self._progress.update(done, f"{task}, row {done + 1:,} of {self._length:,}")
            numbers, *originals = zip(*rows, strict=True)
            cells = [list(map(as_cell, column)) for column in originals]
            for index, years in self._years.items():
                cells[index] = list(map(dated, cells[index], cells[years]))
            yield _Batch(numbers, originals, cells)
            done += len(rows)

    def _find_years(self) -> None:
        """For each column of two-digit years, look for one that has the full year in every row."""
        profiles = dict(enumerate(self._profiles))
        years = [index for index, found in profiles.items() if headers.YEARS.search(found.words)]
        checks = {
            (index, other): YearColumn(profile)
            for index, profile in profiles.items()
            if "short year" in profile.first and not self._own[index].first_year
            for other in years[:_MOST_YEAR_COLUMNS]
        }
        for batch in self._batches("Comparing years") if checks else ():
            for (index, other), check in checks.items():
                if check.agrees:
                    check.add(batch.cells[index], batch.cells[other])
        for (index, other), check in checks.items():
            if check.agrees and self._years.setdefault(index, other) == other:
                profiles[index].year_column = profiles[other].name
                profiles[index].order = check.order

    def _name_columns(self, keep_names: bool) -> None:
        """Move units into names. Where that name is taken, the unit stays in the cells."""
        taken = {profile.name for profile in self._profiles}
        for index, (profile, step) in enumerate(zip(self._profiles, self._steps, strict=True)):
            name = profile.name if keep_names else step.name
            if name != profile.name and name in taken:
                name, profile.settings = profile.name, replace(profile.settings, keep_units=True)
                step = self._steps[index] = step_for(profile, self._own[index])
            self.summary.columns.append(ColumnSummary(profile.name, step, name))

    def _decide(self) -> list[ColumnStep]:
        return list(map(step_for, self._profiles, self._own))

    def _outcomes(self, batch: _Batch) -> list[dict[Cell, Outcome]]:
        pairs = zip(self._steps, batch.cells, strict=True)
        return [step._outcomes(dict.fromkeys(cells)) for step, cells in pairs]

    def _stored(
        self, batch: _Batch, outcomes: Sequence[Mapping[Cell, Outcome]], suffix: str
    ) -> list[list[Any]]:
        typed = suffix in TYPED_SUFFIXES
        columns = [
            [stored(old, cell, found[cell], suffix) for old, cell in zip(olds, cells, strict=True)]
            if typed
            else [found[cell].text for cell in cells]
            for olds, cells, found in zip(batch.originals, batch.cells, outcomes, strict=True)
        ]
        for index, side in itertools.product(self._split, (0, -1)):
            ends = [(outcomes[index][cell].ends or [""])[side] for cell in batch.cells[index]]
            parts = (Outcome(end, "range", (end,)) if end else Outcome("", "blank") for end in ends)
            columns.append([stored("", "", part, suffix) for part in parts] if typed else ends)
        return columns

    def _count(self, batch: _Batch, outcomes: Sequence[Mapping[Cell, Outcome]]) -> None:
        self.summary.rows += len(batch.numbers)
        for column, cells, found in zip(self.summary.columns, batch.cells, outcomes, strict=True):
            first_rows = dict(zip(reversed(cells), reversed(batch.numbers), strict=True))
            for cell, count in Counter(cells).items():
                new, rule, _ = found[cell]
                if rule is None:
                    column._leave(str(cell), first_rows[cell], count)
                elif new != str(cell):
                    column.changed[rule] += count

    def _changes(
        self, batch: _Batch, outcomes: Sequence[Mapping[Cell, Outcome]]
    ) -> Iterator[_Change]:
        for index, (cells, found) in enumerate(zip(batch.cells, outcomes, strict=True)):
            for number, cell in zip(batch.numbers, cells, strict=True):
                new, rule, _ = found[cell]
                if rule and new != str(cell):
                    yield number, index, str(cell), new, rule

    def _record(self, changes: Iterable[_Change], record: Record | None) -> None:
        if record is None:
            return
        for row, index, old, new, rule in changes:
            place = {"row": row, "column": self._profiles[index].name, "column_number": index + 1}
            record(place | {"original": old, "replacement": new, "rule": rule})

    def _has_ends(self, index: int) -> bool:
        """Whether a column's ranges are to be split, and the names for their ends are free."""
        profile, column = self._profiles[index], self.summary.columns[index]
        ranges = profile.settings.ranges == "split" and "range" in profile.first
        if not ranges or column.step.kind != "number" or column.step.problem:
            return False
        names = {other.new_name for other in self.summary.columns}
        if taken := names.intersection(_end_names(column.new_name)):
            self.summary.notes.append(
                f"{column.name!r} was not split, since {min(taken)!r} exists."
            )
        return not taken

    def _labelled_end(self, rule: str) -> list[tuple[int, list[Cell]]]:
        """Return the table's last rows, as far up as they look like totals."""
        skipped = max(len(self._table) - totals.MOST_ROWS, 1)
        end = itertools.islice(self._table.numbered(), skipped, None)
        rows = [(number, list(map(as_cell, row))) for number, row in end]
        labelled = list(itertools.takewhile(lambda row: totals.find_label(row[1]), reversed(rows)))
        missed = [number for number, cells in rows if totals.starts_with_label(cells)]
        if missed and not labelled and rule == "auto":
            self.summary.notes.append(
                f"Row {missed[-1]:,} may hold totals. It was kept, since words or rows follow its "
                "label."
            )
        return labelled[::-1] or (rows[-1:] if rule == "drop" else [])

    def _set_aside(self, last: list[tuple[int, list[Cell]]], *, forced: bool) -> None:
        """Of the labelled last rows, set aside those that are totals, and profile the others."""
        steps = list(map(_for_adding, self._decide(), self._own))
        sums = totals.Sums(len(steps))
        subtotals: list[int] = []
        for batch in () if forced else self._batches("Adding up"):
            rows = list(zip(*batch.cells, strict=True))
            labels = [(label := totals.find_label(row)) and label.alone for row in rows]
            subtotals = subtotals or list(itertools.compress(batch.numbers, labels))
            rows = [row for row, label in zip(rows, labels, strict=True) if not label]
            for index, counts in enumerate(map(Counter, zip(*rows, strict=True))):
                found = steps[index]._outcomes(counts)
                sums.add(index, ((found[cell], count) for cell, count in counts.items()))
        while last:
            number, cells = last[-1]
            row = [step._outcomes([cell])[cell] for step, cell in zip(steps, cells, strict=True)]
            label = totals.find_label(cells)
            if not forced and not (label and sums.confirm(label, row)):
                self.summary.notes.append(
                    f"Row {number:,} is labelled like totals, but not all its figures follow from "
                    "the rows above, so it was kept. Pass --totals drop to set it aside."
                )
                break
            self.summary.totals = {last.pop()[0]: list(map(str, cells))} | self.summary.totals
        if subtotals:
            self.summary.notes.append(f"Row {subtotals[0]:,} may hold subtotals. It was kept.")
        self._length += len(last)
        for _, cells in last:
            for profile, cell in zip(self._profiles, cells, strict=True):
                profile.add(cell, 1)


def _for_adding(step: ColumnStep, own: Settings) -> ColumnStep:
    """Return a step that links no text. An ambiguous column adds up under either decimal mark."""
    if step.kind != "number":
        return ColumnStep(step._profile, step.kind)
    return step_for(step._profile, replace(own, decimal=".")) if step.problem else step


def _end_names(name: str) -> tuple[str, str]:
    stem = headers.without_unit(name)
    return f"{stem}_low{name[len(stem) :]}", f"{stem}_high{name[len(stem) :]}"
