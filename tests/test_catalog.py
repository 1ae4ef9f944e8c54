"""The front door: names, records, registration and what an import costs."""

import re
import sys
import types

import pytest
import torch
from support import run_python

import normkit
from normkit import NormkitError
from normkit.catalog import CALLED_DIRECTLY, export_methods, lookup
from normkit.lab.bench.cases import CASES, case_named

pytestmark = pytest.mark.usefixtures("own_catalogue")


@pytest.mark.slow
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
        (lambda: normkit.create("weight_norm", 64), r"Call normkit\.weights\.weight_norm\(m"),
        (lambda: normkit.create("AdaBN", 64), r"Call normkit\.adapt\.adabn\(model, data\)"),
        (lambda: normkit.create("whitening", 64), r"Call normkit\.retrieval\.Whitening\(\)"),
        (lambda: normkit.nn.GroupNorm(32, 64), r"write GroupNorm\(64, num_groups=32\)"),
        (lambda: normkit.create(None, 8), "Unknown method None"),
        (lambda: normkit.nn.placement("rmsnorm", 8), "of the family token. Choose from: bhyt_b"),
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


def test_every_name_is_found_in_any_spelling():
    for method in normkit.methods():
        bare = method.name.replace("_", "")
        for spelling in (method.name.upper(), bare.title(), "-".join(bare), "_".join(bare)):
            assert lookup(spelling) is lookup(spelling, method.family) is method


def test_whatever_takes_a_name_takes_its_other_spellings():
    assert type(normkit.create("Layer_Norm", 8)) is normkit.nn.LayerNorm
    assert normkit.attention.MultiHeadAttention(8, 2, "NaLa").attention == "nala"
    placement = normkit.nn.placement("Deep-Norm", 8, blocks=2, norm="RMSNorm")
    assert type(placement.new_norm("mlp")) is normkit.nn.RMSNorm
    assert normkit.nn.placement("bhyt-block", 8, blocks=2, norm="BHyT").norm == "bhyt"
    assert case_named("Add+RMS_Norm") is CASES["add+rmsnorm"]
    settings = normkit.lab.Settings.from_mapping({"norms": "RMS_Norm,DyT", "optimizers": "AdamW"})
    assert (settings.norms, settings.optimizers) == (("rmsnorm", "dyt"), ("adamw",))


@pytest.mark.parametrize(
    "call",
    [
        lambda name: normkit.swap(torch.nn.Sequential(), name),
        lambda name: normkit.nn.placement("pre", 8, norm=name),
        lambda name: normkit.bench(name),
    ],
)
@pytest.mark.parametrize("typo", ["softmx", "adamww", "adabnn"])
def test_where_a_norm_is_wanted_only_norms_are_offered(call, typo):
    with pytest.raises(NormkitError, match="rmsnorm") as caught:
        call(typo)
    offered = set(re.findall(r"\w+", str(caught.value)))
    assert offered.isdisjoint(method.name for method in normkit.methods() if not method.is_norm)


@pytest.mark.parametrize("family", CALLED_DIRECTLY)
def test_a_method_that_is_called_directly_is_exported_where_its_record_says(family):
    for method in normkit.methods(family):
        assert method.call.startswith(f"normkit.{family}.{method.build.__name__}(")
        assert getattr(getattr(normkit, family), method.build.__name__) is method.build


@pytest.mark.parametrize("name", ["rms_norm", "whitening"])
def test_a_users_name_wins_over_another_spelling_and_over_a_method_that_is_only_listed(name):
    normkit.register(name, torch.nn.LayerNorm)
    assert type(normkit.create(name, 4)) is torch.nn.LayerNorm
    assert type(normkit.create("rmsnorm", 4)) is normkit.nn.RMSNorm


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
