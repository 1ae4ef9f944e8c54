import sys

import pytest

from normkit import catalog
from normkit.cli import main
from normkit.lab.train.signals import Signals


@pytest.fixture
def own_catalogue(monkeypatch):
    """Let a test register methods, and forget them afterwards."""
    monkeypatch.setattr(catalog, "_records", dict(catalog._catalogue()))


@pytest.fixture(autouse=True)
def _unmeasured(request, monkeypatch):
    """Tracing a model costs more than a tiny run, so only tests marked ``signals`` pay for it."""
    if not request.node.get_closest_marker("signals"):
        monkeypatch.setattr(Signals, "measure", lambda *arguments: None)


@pytest.fixture
def command(monkeypatch, capsys, tmp_path):
    """Run the command line in this process: the exit status, standard output and error."""
    monkeypatch.chdir(tmp_path)

    def run(line):
        monkeypatch.setattr(sys, "argv", ["normkit", *line.split()])
        with pytest.raises(SystemExit) as exit_info:
            main()
        return exit_info.value.code, *capsys.readouterr()

    return run
