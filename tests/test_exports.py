"""The face of each public package: its names, their modules, and what a wrong guess is told."""

import inspect
import pickle
import pydoc
import re
import typing

import pytest
import torch
from support import run_python

import normkit


def packages(package=normkit):
    yield package
    for name in package.__all__:
        if inspect.ismodule(inner := getattr(package, name)):
            yield from packages(inner)


PACKAGES = {package.__name__: package for package in packages()}
for_packages = pytest.mark.parametrize("package", PACKAGES.values(), ids=PACKAGES)


@for_packages
def test_public_classes_and_functions_are_pickled_under_a_public_name(package):
    for name in package.__all__:
        value = getattr(package, name)
        if inspect.isclass(value) or inspect.isfunction(value):
            assert value.__module__ in {*PACKAGES, "normkit.catalog", "normkit.errors"}, name
            assert pickle.loads(pickle.dumps(value)) is value


@for_packages
def test_completion_offers_the_public_names_alone(package):
    assert [name for name in dir(package) if not name.startswith("__")] == sorted(package.__all__)
    assert pickle.loads(pickle.dumps(package)) is package


@pytest.mark.parametrize(
    ("function", "option"),
    [(normkit.lab.search_evonorm, "candidates"), (normkit.terms.link_file, "encoder")],
)
def test_help_shows_the_options_that_a_function_hands_on(function, option):
    assert option in inspect.signature(function).parameters
    assert "**" not in str(inspect.signature(function))


@for_packages
def test_what_a_public_function_returns_is_public(package):
    for name in package.__all__:
        if inspect.isfunction(function := getattr(package, name)):
            returned = repr(inspect.signature(function).return_annotation)
            for path in re.findall(r"normkit\.[\w.]+", returned):
                assert path.rpartition(".")[0] in {*PACKAGES, "normkit.catalog"}, name


def test_a_users_method_can_build_on_an_exported_base():
    assert issubclass(normkit.nn.DyT, normkit.nn.TokenNorm)
    assert issubclass(normkit.nn.PowerNorm, normkit.nn.RunningNorm)
    assert issubclass(normkit.nn.EvoNormS0, normkit.nn.MapNorm)
    assert issubclass(normkit.optim.AdamP, normkit.optim.RuleOptimizer)


def test_the_compare_and_bench_of_the_lab_are_at_the_top():
    assert (normkit.compare, normkit.bench) == (normkit.lab.compare, normkit.lab.bench)
    assert "rivals" in pydoc.render_doc(normkit.bench)


@pytest.mark.parametrize(
    ("package", "name", "ending"),
    [
        (normkit, "RMSNorm", ". Use normkit.nn.RMSNorm."),
        (normkit, "Linker", ". Use normkit.terms.Linker."),
        (normkit, "fit_column", ". Use normkit.text.values.fit_column."),
        (normkit, "AdaBN", ". Use normkit.adapt.adabn."),
        (normkit.nn, "weight_norm", ". Use normkit.weights.weight_norm."),
        (normkit.nn, "Dyt", ". Use normkit.functional.dyt or normkit.nn.DyT."),
        (normkit, "nothing", "has no attribute 'nothing'"),
    ],
)
def test_a_missing_name_says_where_it_lives(package, name, ending):
    with pytest.raises(AttributeError) as caught:
        getattr(package, name)
    assert str(caught.value).endswith(ending)


def test_an_import_of_a_missing_name_says_where_it_lives():
    with pytest.raises(ImportError, match=r"'RMSNorm' from 'normkit'\. Use normkit\.nn\.RMSNorm"):
        from normkit import RMSNorm  # noqa: F401


def test_source_and_annotations_are_still_found():
    assert inspect.getsource(normkit.swap).startswith("def swap(")
    assert "def forward(" in inspect.getsource(normkit.nn.DyT.forward)
    assert typing.get_type_hints(normkit.nn.DyT.forward)["x"] is torch.Tensor


@pytest.mark.slow
def test_compile_traces_through_a_package():
    layer, x = normkit.nn.DyT(4), torch.randn(2, 4)

    def run(x):
        return normkit.functional.rms_norm(layer(x))

    torch.testing.assert_close(torch.compile(run, fullgraph=True, backend="eager")(x), run(x))


@pytest.mark.slow
def test_a_pickled_model_names_no_file_and_opens_in_a_fresh_process(tmp_path):
    model = torch.nn.Sequential(normkit.nn.DyT(4), normkit.weights.UnitLinear(4, 2))
    x = torch.randn(3, 4)
    torch.save((model, x, model(x)), file := tmp_path / "model.pt")
    named = torch.serialization.get_unsafe_globals_in_checkpoint(file)
    ours = {name for name in named if name.startswith("normkit")}
    assert ours == {"normkit.nn.DyT", "normkit.weights.UnitLinear"}
    script = f"""
        import torch
        model, x, y = torch.load({str(file)!r}, weights_only=False)
        print(torch.allclose(model(x), y))
    """
    assert run_python(script).split() == ["True"]


@pytest.mark.slow
def test_probing_for_a_name_loads_no_torch_and_a_result_has_its_public_name():
    script = """
        import sys, normkit, normkit.retrieval, normkit.text
        print(hasattr(normkit, "RMSNorm"), "torch" in sys.modules)
        normkit.terms.Linker
        print(sys.modules["normkit.terms.results"].Match.__module__)
    """
    assert run_python(script).split() == ["False", "False", "normkit.terms"]
