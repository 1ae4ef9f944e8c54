"""``where=``: which of a model's layers a call acts on, and whether it can."""

import fnmatch
import inspect
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

from torch import Tensor, nn

from normkit import catalog
from normkit._model.detect.sites import Site, find, findable
from normkit.errors import OptionError, plain_name, unknown

Selector: TypeAlias = (
    str | type[nn.Module] | Callable[[Site], bool] | Callable[[str, nn.Module], bool]
)
Where: TypeAlias = Selector | Iterable[Selector] | None

_LAYER_KINDS = {"linear": nn.Linear, "conv": nn.modules.conv._ConvNd, "embedding": nn.Embedding}
_FORMS = "a kind, a glob over names, a class, a predicate, or a list of these"


def select(model: nn.Module, sites: Iterable[Site], where: Where, what: str = "norm") -> list[Site]:
    """Return the sites that ``where`` picks. A name or a class takes in all that lies under it.

    Args:
        model: The model that the sites are in.
        sites: The candidates, from ``find`` or :func:`layer_sites`.
        where: A kind, a glob over names, a class, a predicate on a site or on
            ``(name, module)``, or a list of these. None picks all.
        what: What the sites are, for an error.
    """
    sites = list(sites)
    if where is None:
        return sites
    wanted = selectors(where)
    tests = [_test(model, sites, selector, "where", nested=True) for selector in wanted]
    chosen = [site for site in sites if any(test(site) for test in tests)]
    if not chosen and (classes := [one.__name__ for one in wanted if isinstance(one, type)]):
        present = ", ".join(sorted({type(site.module).__name__ for site in sites})) or "none"
        raise OptionError(
            f"where= picks no {what}: none is, or lies in, a {' or '.join(classes)}. Their classes "
            f"are: {present}."
        )
    return chosen


def select_modules(
    model: nn.Module, where: Where, option: str = "where", *, root: bool = True
) -> list[str]:
    """Name the modules that ``where`` picks themselves, without those under them.

    Args:
        model: Any module.
        where: As for :func:`select`. None picks none.
        option: The argument's name, for an error.
        root: Whether the model itself may be picked.
    """
    if not (wanted := selectors(where)):
        return []
    norms = {site.name: site for site in find(model)}
    sites = [norms.get(site.name, site) for site in layer_sites(model) if site.name or root]
    tests = [_test(model, sites, selector, option, nested=False) for selector in wanted]
    chosen = [site.name for site in sites if any(test(site) for test in tests)]
    if not chosen:
        raise OptionError(f"{option}= picks no module of the model. It takes {_FORMS}.")
    return chosen


def layer_sites(model: nn.Module, names: Iterable[str] | None = None) -> list[Site]:
    """Return modules as sites, of the kind ``linear``, ``conv``, ``embedding`` or ``unknown``."""

    def kind(module: nn.Module) -> str:
        if type(module).__name__ == "Conv1D":  # transformers' name for GPT-2's linear layer
            return "linear"
        return next((k for k, base in _LAYER_KINDS.items() if isinstance(module, base)), "unknown")

    modules = dict(model.named_modules(remove_duplicate=names is None))
    return [Site(n, modules[n], kind(modules[n])) for n in (modules if names is None else names)]


def selectors(where: Where) -> list[Selector]:
    if where is None:
        return []
    is_one = isinstance(where, str | nn.Module) or not isinstance(where, Iterable)
    return [where] if is_one else list(where)  # type: ignore[arg-type, list-item]


def outermost(names: Iterable[str]) -> list[str]:
    """Leave out each name that lies under another."""
    found = dict.fromkeys(names)
    return [name for name in found if found.keys().isdisjoint(ancestors(name))]


def ancestors(name: str) -> list[str]:
    parts = name.split(".") if name else []
    return [".".join(parts[:end]) for end in range(len(parts))]


def _test(
    model: nn.Module, sites: list[Site], selector: Any, option: str, *, nested: bool
) -> Callable[[Site], bool]:
    modules = dict(model.named_modules(remove_duplicate=False))  # under any alias
    kind, calls = None, []
    if isinstance(selector, str):
        named = [m for name, m in modules.items() if fnmatch.fnmatchcase(name, selector)]
        calls = [s.name for s in sites if s.functional and fnmatch.fnmatchcase(s.name, selector)]
        norm_kinds = [method.name for method in findable()]
        # A module's name wins over a kind that is spelled loosely, and over "linear" and "conv".
        if selector in norm_kinds or not (named or calls):
            kinds = {plain_name(name): name for name in ("unknown", *_LAYER_KINDS, *norm_kinds)}
            if (kind := kinds.get(plain_name(selector))) is None:
                choices = [*kinds.values(), *modules, *(site.name for site in sites)]
                # A model has too many names to list.
                nearest = str(unknown("name", selector, choices)).partition(" Choose from")[0]
                raise OptionError(
                    f"{nearest} It matches no module. {option}= takes {_FORMS}; the names are "
                    "those of model.named_modules()."
                )
    elif isinstance(selector, type) and issubclass(selector, nn.Module):
        named = [module for module in modules.values() if isinstance(module, selector)]
    else:
        return _predicate(selector, option)
    picked = {inner for m in named for inner in m.modules()} if nested else set(named)
    return lambda site: site.module in picked or site.kind == kind or site.name in calls


def _predicate(selector: Any, option: str) -> Callable[[Site], bool]:
    def takes(count: int) -> bool:
        try:
            inspect.signature(selector).bind(*range(count))
        except TypeError:
            return False
        except ValueError:  # a builtin, such as operator.attrgetter("eps"), may show no signature
            return count == 1
        return True

    if not isinstance(selector, type | nn.Module) and takes(1):
        return selector
    if not isinstance(selector, type | nn.Module) and takes(2):
        return lambda site: selector(site.name, site.module)
    raise OptionError(
        f"{option} takes {_FORMS}, but got {selector!r:.60}. A class is a torch.nn.Module's, and a "
        "predicate takes a site or (name, module)."
    )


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
