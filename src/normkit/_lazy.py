"""Names that a package imports on first use, so that importing it does not import torch."""

import importlib
import importlib.util
import sys
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any


def lazy_names(
    package: str, homes: Mapping[str, str]
) -> tuple[Callable[[str], Any], Callable[[], list[str]]]:
    """Return a package's ``__getattr__`` and ``__dir__``.

    Submodules resolve by themselves; ``homes`` maps any other name to the submodule that has it.
    """
    namespace = vars(sys.modules[package])

    class Package(ModuleType):
        def __setattr__(self, name: str, value: Any) -> None:
            # Importing ``lab/compare.py`` must not put that module in the place of ``lab.compare``.
            if not (name in homes and isinstance(value, ModuleType)):
                super().__setattr__(name, value)

    sys.modules[package].__class__ = Package

    def resolve(name: str) -> Any:
        if name in homes:
            namespace[name] = getattr(importlib.import_module(f".{homes[name]}", package), name)
            return namespace[name]
        public = name.isidentifier() and not name.startswith("_")
        if public and importlib.util.find_spec(f"{package}.{name}"):
            return importlib.import_module(f"{package}.{name}")
        raise AttributeError(f"module {package!r} has no attribute {name!r}")

    return resolve, lambda: sorted({*namespace, *namespace["__all__"]})
