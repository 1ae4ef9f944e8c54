"""A text file, however it was saved."""

import gzip
import random
import unicodedata

import pytest

from normkit.errors import FileError
from normkit.tables.text import read_text

TEXT = "Café “naïve” costs 3 €.\nA second\tline.\n"


def read(tmp_path, content, limit=10_000):
    path, notices = tmp_path / "corpus.txt", []
    path.write_bytes(content)
    return read_text(path, limit=limit, notify=notices.append), notices


@pytest.mark.parametrize(
    "content",
    [
        *(TEXT.encode(encoding) for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-32")),
        ("\ufeff" + TEXT).encode("utf-16-be"),
        TEXT.replace("\n", "\r\n").encode(),
        TEXT.replace("\n", "\r").encode(),
        unicodedata.normalize("NFD", TEXT).encode(),
        gzip.compress(TEXT.encode("utf-16"), mtime=0),
    ],
    ids=range(9),
)
def test_the_same_text_from_any_editor(tmp_path, content):
    assert read(tmp_path, content) == (TEXT, [])


@pytest.mark.parametrize("written", [TEXT, "Er sagte: „Spaß“ und ging."])
def test_windows_1252_is_read_with_a_notice(tmp_path, written):
    text, (notice,) = read(tmp_path, written.encode("cp1252"))
    assert text == written
    assert "1252" in notice


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (b"\xef\xbb\xbf \r\n", "empty"),
        (random.Random(0).randbytes(2000), "binary"),
        (bytes(range(1, 256)) * 4, "binary"),
        ("Привет, мир".encode("cp1251"), "unknown encoding"),
        (b"%PDF-1.7\n1 0 obj", "binary"),
        (TEXT.encode("utf-16-le"), "byte-order mark"),
        (TEXT.encode() * 3 + "é".encode("cp1252"), "mixed with another encoding at byte 141"),
        (TEXT.encode("utf-16")[:-1], "UTF-16 text that is damaged"),
        (gzip.compress(TEXT.encode())[:-9], "damaged gzip"),
        (b"a" * 10_001, "limit"),
        (gzip.compress(b"a" * 1_000_000), "limit"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_cannot_be_read_names_the_cause(tmp_path, content, cause):
    with pytest.raises(FileError, match=rf"corpus\.txt.*{cause}"):
        read(tmp_path, content)
