"""Random draws that depend on a seed and a name, so that variants share their common parts."""

import contextlib
import random
import zlib
from collections.abc import Callable, Iterator
from typing import TypeVar

import numpy as np
import torch
from torch import nn

from normkit._model.state import preserved

Part = TypeVar("Part")


def choose_seed(seed: int | None) -> int:
    return int(torch.randint(2**31, (), device="cpu")) if seed is None else seed


def seed_for(seed: int, name: str) -> int:
    return zlib.crc32(f"{seed} {name}".encode())


def seeded(seed: int, name: str, make: Callable[..., Part], *arguments: object) -> Part:
    """Call ``make`` with random draws that only ``seed`` and ``name`` decide."""
    torch.default_generator.manual_seed(seed_for(seed, name))
    return make(*arguments)


def seed_python(seed: int, name: str) -> None:
    """Seed the global generators of Python and NumPy, which a user's code may draw from."""
    random.seed(seed_for(seed, name))
    np.random.seed(seed_for(seed, name))


@contextlib.contextmanager
def drawing(seed: int, name: str) -> Iterator[None]:
    """Seed the global generators of torch, Python and NumPy, and put them back afterwards."""
    with preserved(nn.Module()):
        torch.default_generator.manual_seed(seed_for(seed, name))
        seed_python(seed, name)
        yield
