"""Files and folders appear whole or not at all, wherever people ask for them."""

import os
import stat
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

from normkit import _files
from normkit._files import check_folder, replacing_folder, write_atomically, writing_file
from normkit.errors import FileError
from normkit.retrieval import Whitening
from normkit.terms import Linker

posix = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX modes and links")
OLD = {"weights": "old", "stale": "old", "notes": "mine"}


def content(folder):
    return {path.name: path.read_text() for path in folder.iterdir()}


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.fixture(params=["elsewhere", "working directory"])
def folder(request, tmp_path, monkeypatch):
    folder = tmp_path / "saved"
    folder.mkdir()
    for name, text in OLD.items():
        (folder / name).write_text(text)
    monkeypatch.chdir(tmp_path if request.param == "elsewhere" else folder)
    return folder


def replace(folder):
    with replacing_folder(folder, ["stale"]) as staging:
        (staging / "weights").write_text("new")


def test_a_folder_keeps_what_is_not_superseded(folder):
    replace(folder)
    assert content(folder) == {"weights": "new", "notes": "mine"}
    assert list(folder.parent.iterdir()) == [folder]


@pytest.mark.parametrize("failing", range(3))
@pytest.mark.parametrize("error", [PermissionError(13, "Denied"), KeyboardInterrupt()], ids=repr)
def test_a_failure_at_any_move_leaves_the_old_folder(folder, monkeypatch, failing, error):
    rename, moves = Path.rename, iter(range(99))

    def unreliable(source, target):
        if next(moves) == failing:
            raise error
        return rename(source, target)

    monkeypatch.setattr(Path, "rename", unreliable)
    with pytest.raises(FileError if isinstance(error, OSError) else KeyboardInterrupt):
        replace(folder)
    assert content(folder) == OLD
    assert list(folder.parent.iterdir()) == [folder]


@pytest.mark.parametrize("last", range(3))
def test_an_interrupt_just_after_any_move_leaves_the_old_folder(folder, monkeypatch, last):
    rename, moves = Path.rename, iter(range(99))

    def interrupted(source, target):
        rename(source, target)
        if next(moves) == last:
            raise KeyboardInterrupt

    monkeypatch.setattr(Path, "rename", interrupted)
    with pytest.raises(KeyboardInterrupt):
        replace(folder)
    assert content(folder) == OLD
    assert list(folder.parent.iterdir()) == [folder]


def test_an_interrupted_undo_deletes_nothing(folder, monkeypatch):
    (folder / "plots").write_text("mine too")
    rename, moves = Path.rename, iter(range(99))

    def interrupted_twice(source, target):
        if next(moves) in (3, 4):
            raise KeyboardInterrupt
        rename(source, target)

    monkeypatch.setattr(Path, "rename", interrupted_twice)

    def replace_two():
        with replacing_folder(folder, ["stale"]) as staging:
            for name in ("weights", "manifest"):
                (staging / name).write_text("new")

    with pytest.raises(KeyboardInterrupt):
        replace_two()
    left = {(path.name, path.read_text()) for path in folder.parent.rglob("*") if path.is_file()}
    assert left >= {*OLD.items(), ("plots", "mine too")}


def test_saving_into_the_working_directory_does_not_remove_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Whitening().fit(np.eye(3)).save(".")
    assert Path.cwd().samefile(tmp_path)
    assert Whitening.load(".").apply(np.eye(3)).shape == (3, 2)


@posix
def test_a_private_folder_stays_private(folder):
    folder.chmod(0o700)
    replace(folder)
    assert mode(folder) == 0o700


@posix
def test_tensors_are_as_readable_as_their_manifest(tmp_path):
    before = os.umask(0o022)
    try:
        Linker({"1": "cook"}, encoder=None).save(tmp_path / "index")
    finally:
        os.umask(before)
    assert [mode(path) for path in (tmp_path / "index").iterdir()] == [0o644, 0o644]


def test_a_failure_of_safetensors_is_explained(tmp_path):
    with pytest.raises(FileError, match="Cannot write"), replacing_folder(tmp_path) as staging:
        safetensors.numpy.save_file({"x": np.ones(1)}, staging / "missing" / "x.safetensors")


def test_a_folder_that_cannot_be_made_is_refused_before_the_work(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(FileError, match="file is not a folder"):
        check_folder(tmp_path / "file" / "below", overwrite=True)


@posix
def test_a_report_is_written_through_a_link_and_never_over_a_pipe(tmp_path):
    (tmp_path / "latest.html").symlink_to("runs/1.html")
    write_atomically(tmp_path / "latest.html", "page")
    assert (tmp_path / "runs" / "1.html").read_text() == "page"
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(FileError, match="not a file"):
        write_atomically(tmp_path / "pipe", "page")


@pytest.fixture(params=["unnamed files", "links", "neither"])
def file_system(request, monkeypatch):
    """What the file system has: as on Linux, as on macOS or NFS, or as on FAT."""

    def unsupported(*_, **__):
        raise PermissionError

    if request.param != "unnamed files":
        monkeypatch.setattr(_files, "_unnamed_file", lambda _: tempfile.TemporaryFile())  # noqa: SIM115
    if request.param == "neither":
        monkeypatch.setattr(os, "link", unsupported)
    return request.param


def test_a_file_is_written_and_replaced(tmp_path, file_system):
    (tmp_path / "usual").touch()
    with writing_file(tmp_path / "out", overwrite=False) as file:
        file.write(b"first")
    assert content(tmp_path) == {"usual": "", "out": "first"}
    assert mode(tmp_path / "out") == mode(tmp_path / "usual")
    write_atomically(tmp_path / "out", "second")
    assert content(tmp_path) == {"usual": "", "out": "second"}


def test_the_second_of_two_runs_fails(tmp_path, file_system, monkeypatch):
    link = os.link

    def overtaken(source, name, **options):
        """Let the other run finish after our last check."""
        if Path(name) == tmp_path / "out" and (file_system == "unnamed files" or not options):
            Path(name).write_text("theirs")
        link(source, name, **options)

    monkeypatch.setattr(os, "link", overtaken)
    ours = writing_file(tmp_path / "out", overwrite=False)
    with pytest.raises(FileError, match="Another run"), ours as file:
        file.write(b"ours")
    assert content(tmp_path) == {"out": "theirs"}


@posix
def test_the_second_of_two_runs_on_a_folder_fails(tmp_path):
    def both():
        with replacing_folder(tmp_path / "out") as staging:
            (staging / "weights").write_text("ours")
            replace(tmp_path / "out")
            assert content(staging) == {"weights": "ours"}  # it was not taken for a dead run's

    with pytest.raises(FileError, match="Another run"):
        both()
    assert content(tmp_path / "out") == {"weights": "new"}


@posix
@pytest.mark.slow
def test_the_next_run_removes_what_a_killed_one_left(tmp_path):
    script = """if True:
        import os, pathlib
        from normkit._files import replacing_folder

        with replacing_folder(pathlib.Path("out")) as staging:
            (staging / "weights").write_text("half")
            os.kill(os.getpid(), 9)
    """
    assert subprocess.run([sys.executable, "-c", script], cwd=tmp_path).returncode == -9
    replace(tmp_path / "out")
    assert list(tmp_path.iterdir()) == [tmp_path / "out"]
