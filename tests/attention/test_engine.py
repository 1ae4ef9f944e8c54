"""The chunked form against the recurrence, written out."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import assert_near
from support.attention import with_gradients

from normkit.attention import engine


def recurrence(a, b, v, memory, decay):
    rows = []
    for i in range(a.size(-2)):
        memory = decay[..., i, :, None] * memory + b[..., i, :, None] * v[..., i, None, :]
        rows.append((a[..., i, :, None] * memory).sum(-2))
    return torch.stack(rows, -2), memory


@settings(max_examples=25)
@given(length=st.integers(1, 140), columns=st.sampled_from([0, 1, 3]), seed=st.integers(0, 99))
def test_chunks_equal_the_recurrence_with_gradients(length, columns, seed):
    torch.manual_seed(seed)
    shapes = [(length, 3), (length, 3), (length, 2), (3, 2)]
    leaves = [torch.randn(2, *shape, dtype=torch.float64).requires_grad_() for shape in shapes]
    decay = torch.rand(2, length, columns, dtype=torch.float64).pow(0.1).requires_grad_()
    actual = engine.chunked(*leaves, decay if columns else None)
    expected = recurrence(*leaves, decay if columns else torch.ones(length, 1))
    leaves += [decay] * bool(columns)
    assert_near(*(with_gradients(torch.cat(pair, -2), leaves) for pair in (actual, expected)))


@pytest.mark.parametrize("length", [18, 75])  # 9 chunks, and 38 that are joined three times
@pytest.mark.parametrize("columns", [0, 1, 3])
def test_chunks_joined_in_pairs_equal_the_recurrence(length, columns, monkeypatch):
    monkeypatch.setattr(engine, "CHUNK", 2)
    test_chunks_equal_the_recurrence_with_gradients.hypothesis.inner_test(length, columns, 0)


def test_a_decay_of_zero_or_near_it_does_not_overflow():
    a, b, v = torch.randn(3, 100, 4).unbind()
    decay = torch.tensor([0.0, 1e-30, 0.01, 1.0]).expand(100, 4)
    expected = recurrence(a.double(), b.double(), v.double(), 0, decay.double())
    assert_near(engine.chunked(a, b, v, None, decay), expected)
