"""What ``swap`` can put in a norm's place: a catalogue method, one of torch's norms, or a class."""

import dataclasses
import inspect
from collections.abc import Callable, Mapping
from typing import Any

from torch import nn

from normkit import catalog
from normkit._options import check_int
from normkit._variant import Variant
from normkit.errors import OptionError, RewriteError
from normkit.functional.checks import check_groups

UNREGISTERED = "unregistered"  # the family of a class of which nothing is known


def _record(name: str, family: str, build: Callable[..., nn.Module]) -> catalog.Method:
    return catalog.Method(name, family, "", "", "", frozenset(), build, lambda _: catalog.Recipe())


def _torch_group_norm(
    dim: int, num_groups: int = 32, eps: float = 1e-5, affine: bool = True
) -> nn.GroupNorm:
    return nn.GroupNorm(check_groups(check_int("dim", dim), num_groups), dim, eps, affine)


# A saved recipe may name these. The list is closed, so that loading imports nothing.
_TORCH = {
    f"torch.nn.{kind.__name__}": _record(f"torch.nn.{kind.__name__}", family, kind)
    for family, kinds in {
        "token": (nn.LayerNorm, nn.RMSNorm),
        "feature_map": (
            *(nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm),
            *(nn.InstanceNorm1d, nn.InstanceNorm2d, nn.InstanceNorm3d),
        ),
        UNREGISTERED: (nn.Identity,),
    }.items()
    for kind in kinds
} | {"torch.nn.GroupNorm": _record("torch.nn.GroupNorm", "feature_map", _torch_group_norm)}


def resolve(
    to: str | type[nn.Module], options: Mapping[str, Any]
) -> tuple[catalog.Method, dict[str, Any]]:
    """Return the record of ``swap``'s target and all its options, if it can stand for a norm."""
    written: Mapping[str, Any] = {}
    if isinstance(to, str):
        variant = Variant.parse(to)
        method = catalog.lookup(variant.method, suggest=["token", "feature_map"])
        written = variant.options
    elif isinstance(to, type) and issubclass(to, nn.Module):
        method = _known(to) or _from_bases(to)
    else:
        raise OptionError(
            f"swap takes a method's name or a module's class, such as 'rmsnorm' or nn.RMSNorm, and "
            f"builds a layer for each norm. It got {to!r}."
        )
    if twice := sorted(written.keys() & options.keys()):
        raise OptionError(f"{twice[0]} is set in {to!r} and as an argument. Set it once.")
    options = {**written, **options}
    _check_stands_for_a_norm(method)
    catalog.check_options(method, options)
    try:
        inspect.signature(method.build).bind(0, **options)
    except TypeError as error:
        raise OptionError(
            f"swap builds each layer as {method.name}(dim, **options), which fails: {error}."
        ) from None
    return method, options


def _known(kind: type) -> catalog.Method | None:
    if kind.__module__.startswith("torch.nn.") and f"torch.nn.{kind.__name__}" in _TORCH:
        return _TORCH[f"torch.nn.{kind.__name__}"]
    return next((method for method in catalog.methods() if method.build is kind), None)


def _from_bases(kind: type[nn.Module]) -> catalog.Method:
    """Return a record for a class that has none. Its nearest known base gives family and traits."""
    base = next(filter(None, map(_known, kind.__mro__)), _record("", UNREGISTERED, kind))
    return dataclasses.replace(base, name=kind.__name__, build=kind)


def _check_stands_for_a_norm(method: catalog.Method) -> None:
    by_hand = f"Put normkit.create({method.name!r}, dim) into the model's own code."
    if method.family in catalog.CALLED_DIRECTLY:
        advice = f"Call {method.call}."
    elif method.family in ("attention", "optimizer", "placement"):
        advice = (
            "For those see normkit.nn.placement and normkit.attention.register_with_transformers."
        )
    elif further := method.further_arguments:
        raise OptionError(
            f"{method.name} needs {' and '.join(further)} beside its input, which a norm's callers "
            f"do not pass. {by_hand}"
        )
    else:
        advice = by_hand
    if not method.is_norm:
        raise OptionError(
            f"swap replaces norms, and {method.name} is of the family {method.family}. {advice}"
        )


def reference(method: catalog.Method) -> Any:
    """Return what an edit notes of a target: its name or, if it has none to go by, its class."""
    is_named = method in (*_TORCH.values(), *catalog.methods())
    return method.name if is_named else method.build


def create(target: str | type[nn.Module], dim: Any, options: Mapping[str, Any]) -> nn.Module:
    """Build a layer from what :func:`reference` returned."""
    if not isinstance(target, str):
        return target(dim, **options)
    if target in _TORCH:
        return _TORCH[target].build(dim, **options)
    return catalog.create(target, dim, **options)


def stored_name(kind: type) -> str:
    """Return the name under which a recipe stores a class, which must be registered by now."""
    if method := _known(kind):
        return method.name
    raise RewriteError(
        f"A norm was swapped for {kind.__name__}, and a saved model names only registered methods. "
        f"Call normkit.register('my_norm', {kind.__name__}) before saving, and before loading."
    )


def suitable_groups(dim: int, usual: int, *, has_positions: bool) -> int:
    """Return the usual number of groups if it suits ``dim`` channels, or else the nearest below.

    A number that we choose leaves each group four channels or more, as far as there are any.
    Without positions to average over, smaller groups keep little but the signs of their input.
    """
    if has_positions and dim % usual == 0:
        return usual
    return next(count for count in range(max(min(usual, dim // 4), 1), 0, -1) if dim % count == 0)
