import functools

import pytest

from normkit._model.detect import sites, standin

_verdicts = {}


@pytest.fixture(autouse=True)
def _probe_each_norm_once(monkeypatch):
    """Every adaptation begins with ``find``, whose probing would take most of the time here."""

    def remembered(probe, module, seen):
        if list(module.children()):
            return probe(module, seen)
        key = standin.fingerprint(module), seen
        return _verdicts.get(key) or _verdicts.setdefault(key, probe(module, seen))

    monkeypatch.setattr(sites, "probe", functools.partial(remembered, sites.probe))
