"""What the manual shows is supported for good: it may be added to, and never removed or changed.

``public_surface.txt`` lists it as it was last released. New names, methods, flags and optional
arguments pass without an edit, and what the manual does not show may change freely. For a release,
write the list again:

    python tests/test_public_surface.py
"""

import dataclasses
import importlib
import inspect
import re
from pathlib import Path

import pytest
import torch
import typer

import normkit
from normkit.cli import app

LISTING = Path(__file__).with_name("public_surface.txt")
HEADER = "# Supported for good. Written by: python tests/test_public_surface.py\n"
# Their ``__all__`` only tells the type checker what the rest of normkit may import.
INTERNAL = ("normkit.kernels",)
# Only normkit makes these, so their constructors may change.
RETURNED = {
    *("Attachment", "Benchmark", "Changes", "ColumnStep", "Comparison", "Diagnosis", "Method"),
    *("NSNCodes", "PerTask", "Replacement", "Reranker", "Search", "Site", "SourceFree", "Summary"),
    *("Evaluation", "FilePipeline", "Finding", "FoldScores", "Sites", "Standing", "Timing"),
}
FOR_CONTRIBUTORS = ("architecture.md", "contributing.md")
# The manual shows these by a rule, and not one by one.
BY_RULE = r"catalogue .*|normkit\.functional\.\w+|normkit\.attention\.\w+_attention"


def public_modules():
    root = Path(normkit.__file__).parent
    for path in sorted(root.rglob("*.py")):
        name = ".".join(path.relative_to(root.parent).with_suffix("").parts)
        exports = re.search("^ *__all__", path.read_text("utf-8"), re.M)
        if exports and not name.startswith(INTERNAL):
            yield importlib.import_module(name.removesuffix(".__init__"))


class Shown(str):
    __repr__ = str.__str__


def shown(default):
    """Spell out a plain default. An object's repr may hold an address, or change with torch."""
    parts = default if isinstance(default, tuple) else [default]
    plain = all(isinstance(part, bool | int | float | str | None) for part in parts)
    return Shown(repr(default) if plain else "...")


def signature_of(function, *, is_method=False):
    parameters = [
        p.replace(annotation=p.empty, default=p.empty if p.default is p.empty else shown(p.default))
        for p in inspect.signature(function).parameters.values()
        if not p.name.startswith("_")
    ]
    return inspect.Signature(parameters[is_method:])


def describe(name, thing):
    """Yield names, each with its signature or None."""
    if not inspect.isclass(thing):
        yield name, signature_of(thing) if inspect.isroutine(thing) else None
        return
    is_made_by_users = thing.__name__ not in RETURNED and not issubclass(thing, Exception)
    yield name, signature_of(thing) if is_made_by_users else None
    if issubclass(thing, torch.nn.Module):  # its other members serve normkit's own protocols
        yield f"{name}.forward", signature_of(thing.forward, is_method=True)
        return
    ours = [base for base in thing.__mro__ if base.__module__.startswith("normkit.")]
    members = {member for base in ours for member in vars(base)}
    if dataclasses.is_dataclass(thing):
        members.update(field.name for field in dataclasses.fields(thing))
    for member in sorted(members):
        if not member.startswith("_") or member == "__call__":
            value, signature = getattr(thing, member, None), None
            if inspect.isfunction(value) or inspect.ismethod(value):
                unbound = inspect.isfunction(inspect.getattr_static(thing, member))
                signature = signature_of(value, is_method=unbound)
            yield f"{name}.{member}", signature


def commands(name, command):
    """Yield a line with what a command requires, and one for each name of each option."""
    usage, options = [name], []
    for parameter in command.params:
        if parameter.param_type_name == "argument":
            word = parameter.name.upper() + "..." * (parameter.nargs < 0)
            usage.append(word if parameter.required else f"[{word}]")
            continue
        usage += parameter.opts[:1] * parameter.required
        unset = parameter.required or parameter.default in (None, "") or parameter.default is False
        default = "" if unset else f" (default: {parameter.default})"
        options += [f"{name} {flag}{default}" for flag in parameter.opts]
        options += [f"{name} {flag}" for flag in parameter.secondary_opts]
    yield from dict.fromkeys([" ".join(usage), *options])
    for word, inner in sorted(getattr(command, "commands", {}).items()):
        yield from commands(f"{name} {word}", inner)


def surface():
    entries = {}
    for module in sorted(public_modules(), key=lambda module: module.__name__):
        for name in sorted(module.__all__):
            entries.update(describe(f"{module.__name__}.{name}", getattr(module, name)))
    for method in sorted(normkit.methods(), key=lambda method: (method.family, method.name)):
        is_ours = method.build.__module__.startswith("normkit.")
        signature = signature_of(method.build) if is_ours else None
        entries[f"catalogue {method.family} {method.name}"] = signature
    lines = commands("$ normkit", typer.main.get_command(app))
    return entries | dict.fromkeys(lines)


def words_of_the_manual(root):
    """Return the names and flags that the users' pages set as code."""
    pages = [root / "README.md", *(root / "docs").glob("*.md")]
    text = "\n".join(page.read_text("utf-8") for page in pages if page.name not in FOR_CONTRIBUTORS)
    code = " ".join(re.findall(r"```.*?```|`[^`]+`", text, re.S))
    return {*re.findall(r"\w+", code), *re.findall(r"(?<![\w-])--?\w[\w-]*", code)}


def is_shown(name, words):
    """Whether the manual has the last word of an entry: a name, a member or a command's flag."""
    if name.startswith("$"):
        flag = re.fullmatch(r"\$ normkit[a-z -]*? (--?\w[\w-]*)( \(default: .*)?", name)
        # With no flag it is a command's usage. The manual may show a flag as its Python argument.
        return not flag or not words.isdisjoint([flag[1], flag[1].lstrip("-").replace("-", "_")])
    name = re.sub(r"\.(forward|__call__)$", "", name)
    return bool(re.fullmatch(BY_RULE, name)) or name.rpartition(".")[2] in words


def still_holds(line, entries):
    """Whether every call that a listed line allowed means the same today."""
    if line in entries:
        return True
    name, _, listed = line.partition("(")
    if (signature := entries.get(name)) is None:
        return False
    old = set(re.findall(r"(?:^|, )\**(\w+)(?=[=,)])", listed))
    kept = list(signature.parameters.values())
    for parameter in reversed(kept.copy()):  # leave out the additions that no old call can notice
        later = kept[kept.index(parameter) + 1 :]
        shifts = parameter.kind < parameter.KEYWORD_ONLY and any(
            other.kind < other.KEYWORD_ONLY for other in later
        )
        variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        optional = variadic or parameter.default is not parameter.empty
        if parameter.name not in old and optional and not shifts:
            kept.remove(parameter)
    return line == f"{name}{inspect.Signature(kept)}"


def test_a_package_that_works_out_its_exports_is_covered():
    assert {"normkit.nn.RMSNorm", "normkit.nn.Residual"} <= surface().keys()


def test_only_what_the_manual_shows_is_listed():
    words = {"swap", "undo", "RMSNorm", "--seeds"}
    shown = ["normkit.swap", "normkit.Changes.undo", "normkit.nn.RMSNorm.forward"]
    shown += ["$ normkit compare --seeds (default: 3)", "$ normkit diagnose MODEL"]
    hidden = ["normkit.lab.Comparison.next_run", "$ normkit compare --heads"]
    assert [name for name in shown + hidden if is_shown(name, words)] == shown


def test_nothing_public_was_removed_or_changed():
    entries, listed = surface(), LISTING.read_text("utf-8").splitlines()[1:]
    assert listed
    assert [line for line in listed if not still_holds(line, entries)] == []


@pytest.mark.parametrize(
    ("today", "holds"),
    [
        (lambda x, eps=0.1, *, bias=True: None, True),
        (lambda x, eps=0.1, axis=-1, *, cast=None, bias=True, **options: None, True),
        (lambda x, axis=-1, eps=0.1, *, bias=True: None, False),
        (lambda x, eps=0.1, *, axis, bias=True: None, False),
        (lambda x, eps=0.2, *, bias=True: None, False),
        (lambda x, epsilon=0.1, *, bias=True: None, False),
        (lambda x, *, eps=0.1, bias=True: None, False),
        (lambda x, eps=0.1: None, False),
        (None, False),
    ],
)
def test_only_additions_pass(today, holds):
    entries = dict(describe("norm", today)) if today else {}
    assert still_holds("norm(x, eps=0.1, *, bias=True)", entries) == holds


if __name__ == "__main__":
    words = words_of_the_manual(LISTING.parents[1])
    entries = [(name, signature) for name, signature in surface().items() if is_shown(name, words)]
    lines = (f"{name}{signature or ''}\n" for name, signature in entries)
    LISTING.write_text(HEADER + "".join(lines), "utf-8")
