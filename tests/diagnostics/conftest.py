import pytest
from torch import nn

from normkit._model.detect import sites, standin

_verdicts = {}


@pytest.fixture(autouse=True)
def _probe_torchs_norms_once(monkeypatch):
    """Probing has its own tests, and would take half of the time here."""
    probe = sites.probe

    def remembered(module, seen):
        if type(module) not in (nn.LayerNorm, nn.BatchNorm1d, nn.BatchNorm2d):
            return probe(module, seen)
        key = standin.fingerprint(module), seen
        if key not in _verdicts:
            _verdicts[key] = probe(module, seen)
        return _verdicts[key]

    monkeypatch.setattr(sites, "probe", remembered)
