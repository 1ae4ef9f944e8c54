"""The front door: names, records, registration and what an import costs."""

import sys
import types

import pytest
import torch
from support import run_python

import normkit
from normkit import NormkitError
from normkit.catalog import export_methods, lookup

pytestmark = pytest.mark.usefixtures("own_catalogue")


def test_importing_and_asking_for_help_load_neither_torch_nor_numba():
    script = """
        import contextlib, sys, normkit.cli
        for sys.argv[1:] in (["--help"], ["compare", "--help"], ["--version"]):
            with contextlib.suppress(SystemExit):
                normkit.cli.main()
        print(sorted({"torch", "numba", "matplotlib"} & sys.modules.keys()))
        print(normkit.nn.RMSNorm(4), callable(normkit.lab.compare), "numba" in sys.modules)
    """
    assert run_python(script).splitlines()[-2:] == ["[]", "RMSNorm((4,)) True False"]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: normkit.create("rms_nrm", 8), "Did you mean 'rmsnorm'"),
        (lambda: normkit.create("LayerNorm1", 8), "Did you mean 'layernorm'"),
        (lambda: normkit.create("dyt", 8, alpha=1), "Did you mean 'alpha_init'"),
        (lambda: normkit.create("adamp", 8), "is an optimizer"),
        (lambda: normkit.methods("tokens"), "Did you mean 'token'"),
        (lambda: normkit.create("rmsnorm", 8, cast="before"), "Did you mean 'before_gain'"),
        (lambda: normkit.create("rmsnorm", 8, eps=-1), "eps must be 0 or more"),
        (lambda: normkit.create("layernorm", 8, eps=None), "eps must be a finite number"),
        (lambda: normkit.create("layernorm", (2, 4), axis=1), "one axis"),
        (lambda: normkit.create("dyt", 8, bias="false"), "True or False"),
        (lambda: normkit.create("prmsnorm", 8), "0 of 8 channels"),
        (lambda: normkit.create("prmsnorm", 8, p=2), "16 of 8 channels"),
        (lambda: normkit.create("seednorm", 8, num_heads=3), "divides 8"),
        (lambda: normkit.create("bhyt", 8, kappa=0), "above 0"),
        (lambda: normkit.create("eln", 8, beta_init=-1), "0 or more"),
        (lambda: normkit.register("rmsnorm", torch.nn.RMSNorm), "exists already"),
        (lambda: normkit.register("a,b"), "letters, digits"),
        (lambda: normkit.register(torch.nn.RMSNorm), "@normkit.register"),
        (lambda: normkit.register("mine", traits={"fuse"}), "Did you mean 'fused'"),
    ],
)
def test_mistakes_name_their_fix(call, message):
    with pytest.raises(NormkitError, match=message):
        call()


def test_a_users_method_is_listed_built_and_replaceable():
    @normkit.register("softsign", traits={"elementwise"})
    class Softsign(torch.nn.Softsign):
        """Divide by one plus the size.

        And more.
        """

        def __init__(self, dim):
            super().__init__()

    (record,) = (method for method in normkit.methods("token") if method.name == "softsign")
    assert (record.summary, record.traits) == ("Divide by one plus the size.", {"elementwise"})
    assert isinstance(normkit.create("softsign", 4), Softsign)
    normkit.register("softsign", torch.nn.LayerNorm, replace=True)
    assert normkit.create("softsign", 4, eps=0.5).eps == 0.5


def test_repr_shows_the_options_that_were_set():
    layer = normkit.create("rmsnorm", 8, eps=1e-5, bias=True, cast="before_gain")
    assert repr(layer) == "RMSNorm((8,), eps=1e-05, bias=True, cast='before_gain')"
    assert repr(normkit.create("dyt", 8, bias=False)) == "DyT(8, bias=False)"


def test_every_record_says_what_it_does_where_it_is_from_and_how_it_was_checked():
    for method in normkit.methods():
        assert all((method.summary, method.paper, method.checked_against)), method.name


def test_a_new_file_is_all_that_a_built_in_method_needs(tmp_path, monkeypatch):
    source = """
import normkit, torch

@normkit.register("softsign")
class Softsign(torch.nn.Softsign): ...

class Helper: ...
"""
    (tmp_path / "newcomer.py").write_text(source)
    package = types.ModuleType("layers_of_a_test")
    package.__path__ = [str(tmp_path)]
    monkeypatch.setitem(sys.modules, package.__name__, package)
    assert export_methods(package.__name__) == ["Softsign"]
    assert package.Softsign is lookup("softsign").build
