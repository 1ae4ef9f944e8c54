"""Text in pieces gives what the whole text would, as bytes and under a tokenizer."""

import gzip
import hashlib
import itertools
import tracemalloc
import unicodedata
from pathlib import Path
from random import Random

import numpy as np
import pytest
import tokenizers
import torch
from hypothesis import assume, given
from hypothesis import strategies as st
from support.lab import TINY
from tokenizers import models, normalizers, pre_tokenizers, trainers

from normkit import NormkitError
from normkit.lab import GPT, Comparison, compare
from normkit.lab.data import token_file, tokenizing
from normkit.lab.data.corpus import Corpus
from normkit.lab.data.tokenizing import HubTokenizer, Tokenizer
from normkit.lab.train.trainer import Trainer

UNSPACED = "".join(Random(0).choices("数据的归一化没有空格。", k=3000))
TEXT = f"{token_file._built_in_text()[:30_000]}{UNSPACED} The end."


@given(
    text=st.text("ae \r\n\u0301\u0323\u1100\u1161\u11a8\u0b47\u0b3e\U0001f600", max_size=12),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    piece=st.integers(1, 4),
    packed=st.booleans(),
)
def test_pieces_may_end_anywhere(tmp_path, monkeypatch, text, encoding, piece, packed):
    assume(text.strip())
    monkeypatch.setattr("normkit.tables.text._CHUNK", piece)
    path, content = tmp_path / "text.txt", text.encode(encoding)
    path.write_bytes(gzip.compress(content) if packed else content)
    whole = unicodedata.normalize("NFC", text.replace("\r\n", "\n").replace("\r", "\n"))
    expected = f"{whole.strip()}\n".encode() * 2
    tokens = token_file.read_tokens([path, path], Tokenizer(), None, progress=False)
    assert tokens.ids.tobytes() == expected
    assert tokens.sha256 == hashlib.sha256(expected).hexdigest()


def test_batches_are_windows_of_the_joined_splits(tmp_path):
    (tmp_path / "text.txt").write_text(TEXT[:1500])
    corpus = Corpus([tmp_path / "text.txt"], context=8)
    windows = corpus.splits["train"].unfold(0, 9, 1).long()
    starts = torch.randint(len(windows), (3, 200), generator=torch.Generator().manual_seed(5))
    inputs, targets = next(corpus.training_batches(200, seed=5, skip=2))
    assert torch.equal(inputs, windows[starts[2], :-1])
    assert torch.equal(targets, windows[starts[2], 1:])
    scored = torch.cat([batch.targets for batch in corpus.held_out("tune", 4, most=10**6)])
    assert torch.equal(scored, corpus.splits["tune"][1:].unfold(0, 8, 8).long())


def test_memory_does_not_grow_with_the_text(tmp_path, monkeypatch):
    for name in ("tables.text._CHUNK", "lab.data.corpus._OVERLAP_BYTES"):
        monkeypatch.setattr(f"normkit.{name}", 1 << 14)
    path = tmp_path / "one-line.txt"
    path.write_bytes(b"many words " * 400_000)
    tracemalloc.start()
    try:
        corpus = Corpus([path], context=8)
        described, _ = corpus.describe(), next(corpus.training_batches(4, seed=0))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert sum(described["tokens"].values()) == path.stat().st_size
    assert peak < path.stat().st_size / 8


def test_a_large_text_is_tokenized_once_unless_it_changes(tmp_path, monkeypatch):
    monkeypatch.setattr(token_file, "_WORTH_KEEPING", 0)
    path, readings, real = tmp_path / "text.txt", [], token_file._stripped
    monkeypatch.setattr(token_file, "_stripped", lambda text: readings.append(1) or real(text))

    def read(encoding="cp1252"):
        tokens = token_file.read_tokens([path], Tokenizer(), tmp_path / "kept", False, encoding)
        tokens.keep()
        return tokens.ids.tobytes().decode(), len(readings)

    path.write_bytes("a small café".encode("cp1252"))
    assert read() == read() == ("a small café\n", 1)
    path.write_bytes("a large café".encode("cp1252"))
    assert read() == ("a large café\n", 2)
    (tmp_path / "kept" / "tokens.bin").write_bytes(b"a la")
    assert read() == ("a large café\n", 3)
    assert read("cp1251") == ("a large cafй\n", 4)


def trained(kind, path, size=400):
    """A small tokenizer in the manner of GPT-2's, Llama 2's or BERT's."""
    options = {"vocab_size": size, "show_progress": False, "special_tokens": ["[UNK]"]}
    if kind == "bert":
        tokenizer = tokenizers.Tokenizer(models.WordPiece())
        tokenizer.normalizer = normalizers.BertNormalizer()
        tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
        trainer = trainers.WordPieceTrainer(**options)
    else:
        tokenizer, trainer = tokenizers.Tokenizer(models.BPE()), trainers.BpeTrainer(**options)
    if kind == "gpt2":
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    if kind == "llama":  # it starts any text with a space, and its tokens may span words
        steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        tokenizer.normalizer = normalizers.Sequence(steps)
    tokenizer.train_from_iterator(TEXT.splitlines(keepends=True), trainer)
    tokenizer.save(str(path))
    return tokenizer


@pytest.mark.parametrize("kind", ["gpt2", "llama", "bert"])
def test_passages_get_the_tokens_of_the_whole_text(kind, tmp_path, monkeypatch):
    monkeypatch.setattr(tokenizing, "_PASSAGE", 600)
    expected = trained(kind, tmp_path / "tokenizer.json").encode(TEXT).ids
    edges = [0, 1, 5000, 5001, 20_000, len(TEXT)]
    pieces = (TEXT[start:end] for start, end in itertools.pairwise(edges))
    arrays = list(HubTokenizer(str(tmp_path / "tokenizer.json")).encode(pieces))
    assert len(arrays) > 50
    assert np.concatenate(arrays).tolist() == expected


def test_no_text_is_lost_in_a_run_of_repeats(tmp_path, monkeypatch):
    """Tokens longer than the margin cannot all be those of the whole text."""
    monkeypatch.setattr(tokenizing, "_PASSAGE", 600)
    text, tokenizer = "abcdefghijk" * 500, tokenizers.Tokenizer(models.BPE())
    tokenizer.train_from_iterator([text], trainers.BpeTrainer(vocab_size=28, show_progress=False))
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    ids = np.concatenate([*HubTokenizer(str(tmp_path / "tokenizer.json")).encode([text])])
    assert "".join(map(tokenizer.id_to_token, ids.tolist())) == text


def test_a_comparison_under_a_tokenizer(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(Comparison, "to_html", lambda *arguments: None)
    Path("text.txt").write_text(TEXT, "utf-8")
    Path("setup").mkdir()
    Path("setup/run.toml").write_text('tokenizer = "tokenizer.json"')
    tokenizer = trained("gpt2", "setup/tokenizer.json")
    settings = TINY | {"norms": "rmsnorm", "config": "setup/run.toml", "output": "out"}
    rows, real = set(), Trainer.call
    monkeypatch.setattr(Trainer, "call", lambda t, m, b: rows.add(len(b.inputs)) or real(t, m, b))
    result = compare("text.txt", **settings)
    assert max(rows) == TINY["batch_size"]  # scoring holds no more logits than a step
    assert sum(result.data["tokens"].values()) == len(tokenizer.encode(f"{TEXT.strip()}\n").ids)
    model = GPT("rmsnorm", blocks=1, width=16, vocabulary=400)
    assert result.runs[0]["parameters"] == sum(p.numel() for p in model.parameters())
    assert "nats per token" in str(Comparison.load("out"))
    trained("gpt2", "setup/tokenizer.json", size=300)
    with pytest.raises(NormkitError, match="the text's tokens are different"):
        compare("text.txt", **settings)
