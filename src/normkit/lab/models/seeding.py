"""Random starts that depend on a part's name, so that variants share what they have in common."""

import zlib
from collections.abc import Callable
from typing import TypeVar

import torch

Part = TypeVar("Part")


def choose_seed(seed: int | None) -> int:
    return int(torch.randint(2**31, (), device="cpu")) if seed is None else seed


def seeded(seed: int, name: str, make: Callable[..., Part], *arguments: object) -> Part:
    """Call ``make`` with random draws that only ``seed`` and ``name`` decide."""
    torch.default_generator.manual_seed(zlib.crc32(f"{seed} {name}".encode()))
    return make(*arguments)
