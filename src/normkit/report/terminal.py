"""Tables, messages and progress in a terminal. Nothing printed here is read as markup."""

import io
import sys
import time
from collections.abc import Iterable
from typing import Self, TypeAlias

import rich.box
import rich.progress
import rich.table
from rich.console import Console
from rich.text import Text

from normkit.report.table import Table, printable

Section: TypeAlias = Table | str

_UNLIMITED = 240  # a pipe has no width, and a row cut in two cannot be searched
_LOG_SECONDS = 30


def show(table: Table, notes: Iterable[str] = ()) -> None:
    """Print a table, and notes below it, to standard output."""
    show_sections([table, *notes])


def to_text(table: Table, notes: Iterable[str] = ()) -> str:
    return sections_to_text([table, *notes])


def show_sections(sections: Iterable[Section], *, stderr: bool = False) -> None:
    """Print tables and lines in turn to standard output, or to standard error."""
    width = None if (sys.stderr if stderr else sys.stdout).isatty() else _UNLIMITED
    _print_sections(Console(width=width, stderr=stderr), sections)


def sections_to_text(sections: Iterable[Section]) -> str:
    buffer = io.StringIO()
    _print_sections(Console(file=buffer, width=_UNLIMITED, force_jupyter=False), sections)
    return buffer.getvalue().rstrip()


def tell(message: str) -> None:
    """Print a result to standard output."""
    Console().print(Text(printable(message)), soft_wrap=True)


def say(message: str, style: str = "") -> None:
    """Print a message to standard error."""
    Console(stderr=True).print(Text(printable(message), style), soft_wrap=True)


def _print_sections(console: Console, sections: Iterable[Section]) -> None:
    for section in sections:
        if isinstance(section, Table):
            for part in _fitted(section, console.width):
                console.print(_grid(part))
        else:
            console.print(Text(printable(section)), soft_wrap=not console.is_terminal)


def _fitted(table: Table, width: int) -> list[Table]:
    """Cut a table whose numbers would crowd out its first column into several that repeat it."""
    lines = [table.header, *table.rows]
    widths = [max(map(len, column)) + 2 for column in zip(*lines, strict=True)]
    if not widths or 0 in table.numeric:
        return [table]
    groups: list[list[int]] = [[0]]
    for index in range(1, len(widths)):
        numbers = sum(widths[i] for i in (*groups[-1], index) if i in table.numeric)
        if len(groups[-1]) > 1 and min(widths[0], width // 3) + numbers > width:
            groups.append([0])
        groups[-1].append(index)
    return [
        Table(
            [table.header[i] for i in group],
            [[row[i] for i in group] for row in table.rows],
            [place for place, i in enumerate(group) if i in table.numeric],
        )
        for group in groups
    ]


def _grid(table: Table) -> rich.table.Table:
    grid = rich.table.Table(box=rich.box.SIMPLE_HEAD, pad_edge=False, padding=(0, 0, 0, 1))
    for index, title in enumerate(table.header):
        grid.add_column(
            Text(printable(title)),
            justify="right" if index in table.numeric else "left",
            no_wrap=index in table.numeric,
            overflow="fold",
        )
    for row in table.rows:
        grid.add_row(*(Text(printable(cell)) for cell in row))
    return grid


class Progress:
    """A bar in a terminal, and a line now and then in a log."""

    def __init__(self, total: int | None, *, visible: bool) -> None:
        self._console = Console(stderr=True, quiet=not visible)
        self._live = visible and (self._console.is_terminal or self._console.is_jupyter)
        self._bar = rich.progress.Progress(
            rich.progress.TextColumn("{task.description}", markup=False),
            rich.progress.BarColumn(),
            rich.progress.TaskProgressColumn(),
            rich.progress.TimeRemainingColumn(),
            console=self._console,
            transient=True,
            refresh_per_second=2,  # drawing competes with the work that is being timed
            disable=not self._live,
        )
        self._task = self._bar.add_task("", total=total)
        self._last_line = time.monotonic()

    def __enter__(self) -> Self:
        if self._live:
            self._bar.start()
        return self

    def __exit__(self, *exception: object) -> None:
        if self._live:
            self._bar.stop()

    def update(self, completed: int, description: str, *, total: int | None = None) -> None:
        """Give ``total`` if the work has grown."""
        text = printable(description)
        self._bar.update(self._task, completed=completed, description=text, total=total)
        if not self._live and time.monotonic() - self._last_line > _LOG_SECONDS:
            task = self._bar.tasks[0]
            self.say(f"{task.percentage:.0f}% {description}" if task.total else description)

    def say(self, message: str) -> None:
        self._last_line = time.monotonic()
        self._console.print(Text(printable(message)), soft_wrap=True)
