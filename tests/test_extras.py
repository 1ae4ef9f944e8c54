"""A missing extra names the command that installs it."""

import re
import sys
from pathlib import Path

import pytest

import normkit
from normkit import NormkitError
from normkit._extras import require


def test_the_terminal_shows_the_command_whole(command, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    status, _, message = command("diagnose some/model --quiet")
    assert status == 1
    assert message.endswith('from your clone of normkit with: pip install ".[hf]"\n')
    assert message.count("\n") == 1


def test_a_broken_library_is_not_called_missing(tmp_path, monkeypatch):
    (tmp_path / "broken.py").write_text("raise ImportError('undefined symbol')")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(NormkitError, match=r"fails to import \(undefined symbol\)"):
        require("broken", extra="text", purpose="This")


def test_no_other_message_says_how_to_install_normkit():
    sources = [p for p in Path(normkit.__file__).parent.rglob("*.py") if p.name != "_extras.py"]
    hint = re.compile(r"pip install \W*(normkit|\.\[|transformers)")
    assert [path.name for path in sources if hint.search(path.read_text("utf-8"))] == []
