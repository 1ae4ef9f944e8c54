"""A text file, however it was saved."""

import gzip
import random
import unicodedata

import pytest

from normkit.errors import FileError, OptionError
from normkit.tables.text import read_text

TEXT = "Café “naïve” costs 3 €.\nA second\tline.\n"


def read(tmp_path, content, encoding=None):
    (path := tmp_path / "corpus.txt").write_bytes(content)
    return read_text(path, limit=10_000, encoding=encoding)


@pytest.mark.parametrize(
    "content",
    [
        *(TEXT.encode(encoding) for encoding in ("utf-8", "utf-8-sig", "utf-16")),
        ("\ufeff" + TEXT).encode("utf-16-be"),
        TEXT.replace("\n", "\r\n").encode(),
        TEXT.replace("\n", "\r").encode(),
        unicodedata.normalize("NFD", TEXT).encode(),
        gzip.compress(TEXT.encode("utf-16"), mtime=0),
    ],
    ids=range(8),
)
def test_the_same_text_from_any_editor(tmp_path, content):
    assert read(tmp_path, content) == TEXT


@pytest.mark.parametrize(
    ("encoding", "name", "in_cp1252"),
    [
        ("cp1252", "Müller", "Müller"),
        ("cp1251", "Иванов", "Èâàíîâ"),
        ("cp1250", "Łuk", "£uk"),
        ("mac_roman", "Müller", "MŸller"),
        ("gbk", "北京市", "±±¾©ÊÐ"),
    ],
)
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_a_code_page_is_never_guessed(tmp_path, encoding, name, in_cp1252, end):
    content = f"id,name{end}1,Lee{end}2,{name}{end}3,Ng".encode(encoding)
    with pytest.raises(FileError, match=f"line 3 .* read '2,{in_cp1252}'.* --encoding cp1252"):
        read(tmp_path, content)
    assert read(tmp_path, content, encoding) == f"id,name\n1,Lee\n2,{name}\n3,Ng"


def test_a_byte_order_mark_outranks_a_named_encoding(tmp_path):
    assert read(tmp_path, TEXT.encode("utf-8-sig"), "cp1251") == TEXT


@pytest.mark.parametrize("encoding", ["ansi-1252", "base64", "a.csv"])
def test_an_unknown_encoding_is_refused(tmp_path, encoding):
    with pytest.raises(OptionError, match="Unknown encoding"):
        read(tmp_path, b"text", encoding)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (b"\xef\xbb\xbf \r\n", "empty"),
        (random.Random(0).randbytes(2000), "binary"),
        (bytes(range(1, 256)) * 4, "binary"),
        ("Привет, мир".encode("cp1251"), "line 1 is not UTF-8"),
        (b"%PDF-1.7\n1 0 obj", "binary"),
        (TEXT.encode("utf-16-le"), "byte-order mark"),
        (TEXT.encode() * 3 + "é".encode("cp1252"), "line 7 is not UTF-8"),
        (TEXT.encode("utf-16")[:-1], "line 2 is not valid utf-16"),
        (TEXT.encode("utf-32"), "UTF-32"),
        (gzip.compress(TEXT.encode())[:-9], "damaged gzip"),
        (b"a" * 10_001, "limit"),
        (gzip.compress(b"a" * 1_000_000), "limit"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_cannot_be_read_names_the_cause(tmp_path, content, cause):
    with pytest.raises(FileError, match=rf"corpus\.txt.*{cause}"):
        read(tmp_path, content)
