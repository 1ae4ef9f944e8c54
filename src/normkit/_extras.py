"""Importing a library that only one of normkit's extras installs."""

import importlib
from types import ModuleType

from normkit.errors import NormkitError


def require(module: str, *, extra: str, purpose: str, instead: str = "") -> ModuleType:
    """Import and return ``module``, or say which extra installs it.

    ``purpose`` starts the message, as in "A lexicon". ``instead`` is a sentence on doing without.
    """
    library = module.partition(".")[0]
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        missing = (error.name or library).partition(".")[0]
        # By path, as the name normkit is somebody else's on PyPI. Last, where it is easy to copy.
        fix = f'Install the {extra} extra from your clone of normkit with: pip install ".[{extra}]"'
        raise NormkitError(
            " ".join(filter(None, [f"{purpose} needs {missing}.", instead, fix]))
        ) from None
    except ImportError as error:
        raise NormkitError(
            f"{purpose} needs {library}, which is installed but fails to import ({error}). "
            "Reinstall it."
        ) from error
