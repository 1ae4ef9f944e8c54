"""Which sites a rewrite may touch."""

import fnmatch
from collections.abc import Callable, Iterable
from typing import TypeAlias

from torch import Tensor, nn

from normkit import catalog
from normkit._model.detect.sites import Site, findable
from normkit.errors import OptionError, unknown

Globs: TypeAlias = str | Iterable[str]
Selector: TypeAlias = str | Callable[[Site], bool]
Where: TypeAlias = Selector | Iterable[Selector] | None


def select(model: nn.Module, sites: Iterable[Site], where: Where) -> list[Site]:
    """Return the sites that match a kind, a glob over names, a predicate, or any of several."""
    sites = list(sites)
    if where is None:
        return sites
    selectors = (
        list(where) if isinstance(where, Iterable) and not isinstance(where, str) else [where]
    )
    tests = [_test(model, sites, selector) for selector in selectors]
    return [site for site in sites if any(test(site) for test in tests)]


def _test(model: nn.Module, sites: list[Site], selector: Selector) -> Callable[[Site], bool]:
    if callable(selector):
        return selector
    if not isinstance(selector, str):
        raise OptionError(f"where takes a kind, a glob or a predicate, but got {selector!r}.")
    kinds = {"unknown", *(method.name for method in findable())}
    if selector in kinds:
        return lambda site: selector in (site.kind, site.name)

    def matches(name: str) -> bool:
        return fnmatch.fnmatchcase(name, selector) or fnmatch.fnmatchcase(name, f"{selector}.*")

    names = [name for name, _ in model.named_modules(remove_duplicate=False)]
    calls = [site.name for site in sites if site.functional]  # which no module is named after
    if not any(map(matches, [*names, *calls])):
        suggestion = _suggest_name(selector, [*kinds, *names, *calls])
        raise OptionError(
            f"{suggestion} where= takes a kind, or a glob over the names that normkit.find shows."
        )
    chosen = {model.get_submodule(name) for name in names if matches(name)}  # under any alias
    return lambda site: site.module in chosen or matches(site.name)


def matching(model: nn.Module, globs: Globs, option: str, *, root: bool = True) -> list[str]:
    """Return the names of the outermost modules that match any of the globs.

    Without ``root``, the model itself is not among them.
    """
    names = [name for name, _ in model.named_modules() if name or root]
    found: set[str] = set()
    for glob in [globs] if isinstance(globs, str) or not isinstance(globs, Iterable) else globs:
        if not isinstance(glob, str):
            raise OptionError(f"{option}= takes globs over modules' names, not a {type(glob)}.")
        if not (matches := [name for name in names if fnmatch.fnmatchcase(name, glob)]):
            suggestion = _suggest_name(glob, names)
            raise OptionError(f"{suggestion} {option}= takes globs over model.named_modules().")
        found.update(matches)
    return [name for name in names if name in found and found.isdisjoint(ancestors(name))]


def ancestors(name: str) -> list[str]:
    parts = name.split(".") if name else []
    return [".".join(parts[:end]) for end in range(len(parts))]


def _suggest_name(glob: str, names: Iterable[str]) -> str:
    """Say that nothing matches, and what is nearest. A model has too many names to list."""
    return str(unknown("name", glob, names)).partition(" Choose from")[0]


def skip_reason(site: Site) -> str:
    """Say why no rewrite can change this site, if none can."""
    if site.functional:
        return "it is a function call inside its module's forward, not a layer"
    if site.kind == "unknown":
        return f"its kind is unknown: {site.reason}"
    if not (method := catalog.lookup(site.kind)).is_norm:
        return f"it is a {site.kind}, and no rewrite changes the family {method.family}"
    return obstruction(site.module)


def obstruction(module: nn.Module) -> str:
    """Say why this module's weights cannot be edited or moved, if they cannot."""
    if hasattr(module, "_hf_hook"):
        return "it is offloaded or dispatched by accelerate; rewrite the model before that"
    # FSDP swaps whole copies in for a forward pass, so the tensors alone do not show it.
    if getattr(module, "_is_fsdp_managed_module", False):
        return "its weights are sharded by FSDP; rewrite the model before that"
    if nn.utils.parametrize.is_parametrized(module):
        return "its weights are parametrized"
    for tensor in (*module.parameters(), *module.buffers()):
        if tensor.is_meta:
            return "its weights are on the meta device"
        if tensor.is_inference():
            return "its weights were made under inference_mode; load the model outside it"
        if type(tensor) not in (Tensor, nn.Parameter) or hasattr(tensor, "ds_id"):
            return "its weights are sharded or quantized; rewrite the model before that"
    return ""
