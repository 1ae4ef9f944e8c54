"""What the trainer needs of its data, be it text or images."""

from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol, Self

from torch import Tensor

SPLITS = ("train", "tune", "validation")


class Batch(NamedTuple):
    inputs: Tensor
    targets: Tensor

    def to(self, device: str) -> Self:
        return type(self)(self.inputs.to(device), self.targets.to(device))


class Data(Protocol):
    """Data with the three ``SPLITS``."""

    @property
    def outputs(self) -> int:
        """How many values a target can take."""

    def describe(self) -> dict[str, Any]:
        """Return the ``data`` of ``results.json``."""

    def training_batches(self, batch_size: int, seed: int, skip: int = 0) -> Iterator[Batch]:
        """Yield batches without end, which only the seed decides, from number ``skip`` on."""

    def held_out(self, split: str, batch_size: int, most: int) -> Iterator[Batch]:
        """Yield a fixed part of a split, with up to ``most`` targets."""
