"""The base of callbacks that serve both transformers' Trainer and Lightning's."""

import contextlib
import sys
from typing import Any, Self

from normkit._extras import require

# Lightning is published under two names, and each accepts only its own base class.
_HOSTS = {
    "transformers": "TrainerCallback",
    "lightning.pytorch": "Callback",
    "pytorch_lightning": "Callback",
}


class TrainerCallback:
    """An instance is also a callback of each framework that the program has imported.

    A subclass defines the events of both, whose names differ, as in transformers'
    ``on_train_begin`` and Lightning's ``on_train_start``.

    Attributes:
        hooks: What the callback has put on the model. It is taken off when training ends.
    """

    def __new__(cls, *args: Any) -> Self:
        if _HOSTS.keys().isdisjoint(sys.modules):
            require("transformers", extra="hf", purpose="A Trainer's callback")
        hosts = (getattr(sys.modules[m], name) for m, name in _HOSTS.items() if sys.modules.get(m))
        return object.__new__(type(cls.__name__, (cls, *hosts), {}))

    def __init__(self) -> None:
        self.hooks = contextlib.ExitStack()

    def __reduce__(self) -> tuple[Any, ...]:
        """Lightning pickles its callbacks to spawn processes, and this class has no name there."""
        return TrainerCallback.__new__, (type(self).__base__,), vars(self)

    def on_train_end(self, *args: Any, **kwargs: Any) -> None:
        self.hooks.close()

    def on_exception(self, *args: Any) -> None:
        self.hooks.close()
