import pytest

from normkit.attention import call, engine
from normkit.attention.methods import causal_rn


@pytest.fixture
def small_pieces(monkeypatch):
    """Let a dozen tokens cross every border: of chunks, of stretches, and of blocks of pairs."""
    monkeypatch.setattr(engine, "CHUNK", 4)
    monkeypatch.setattr(call, "CPU_STRETCH", 8)
    monkeypatch.setattr(causal_rn, "CPU_PAIR_BUDGET", 2000)
