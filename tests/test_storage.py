"""The reader of versioned JSON, and the writer of a folder with a manifest."""

import dataclasses
import gzip
import json

import pytest

from normkit._storage import Format, digest, file_digest
from normkit.errors import FileError

FIRST = Format(
    writer="a test",
    version=1,
    name="manifest.json",
    checksum=lambda manifest, folder: digest([manifest, file_digest(folder / "data")]),
    lists_files=True,
)
THIRD = dataclasses.replace(
    FIRST,
    version=3,
    migrations={
        1: lambda old: old | {"seeds": [old.pop("seed")]},
        2: lambda old: old | {"count": len(old["seeds"])},
    },
)


def write(kind, folder, *names, **manifest):
    with kind.writing(folder, manifest) as staging:
        for name in ("data", *names):
            (staging / name).write_text(name)


def read(kind, path):
    with kind.reading(path) as document:
        return document


def test_an_old_version_is_verified_as_stored_and_then_migrated(tmp_path):
    write(FIRST, tmp_path, seed=7)
    expected = {"format_version": 3, "seeds": [7], "count": 1, "files": ["data"]}
    assert read(THIRD, tmp_path) == read(THIRD, tmp_path / "manifest.json") == expected
    (tmp_path / "data").write_text("other")
    with pytest.raises(FileError, match="checksum does not match"):
        read(THIRD, tmp_path)


def test_a_newer_version_asks_for_an_upgrade(tmp_path):
    write(THIRD, tmp_path)
    with pytest.raises(FileError, match=r"version 3.*Upgrade normkit"):
        read(FIRST, tmp_path)


@pytest.mark.parametrize("version", [0, -1, "1", 1.0, True, None])
def test_a_version_that_never_existed_is_damage(tmp_path, version):
    (tmp_path / "manifest.json").write_text(json.dumps({"format_version": version}))
    with pytest.raises(FileError, match=r"damaged .its format_version"):
        read(THIRD, tmp_path)


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_is_read_however_it_was_saved_up_to_the_limit(tmp_path, encoding, pack):
    document = {"format_version": 1, "text": "é" * 500}
    file = tmp_path / "one.json"
    file.write_bytes(pack(json.dumps(document, ensure_ascii=False).encode(encoding)))
    assert read(Format(writer="a test", version=1), file) == document
    with pytest.raises(FileError, match="limit of 500 bytes"):
        read(Format(writer="a test", version=1, limit=500), file)


def test_a_write_replaces_the_earlier_ones_files_and_no_others(tmp_path):
    write(FIRST, tmp_path, "old")
    (tmp_path / "notes").write_text("mine")
    with pytest.raises(KeyboardInterrupt), FIRST.writing(tmp_path, {}):
        raise KeyboardInterrupt
    assert read(FIRST, tmp_path)["files"] == ["data", "old"]
    write(FIRST, tmp_path, "new")
    assert {path.name for path in tmp_path.iterdir()} == {"manifest.json", "data", "new", "notes"}
