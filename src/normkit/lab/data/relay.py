"""Data that the leader reads and hands on, so that other machines need no copy of the files."""

from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor

from normkit.lab.data.batches import Batch
from normkit.lab.data.corpus import Corpus
from normkit.lab.data.images import Images
from normkit.lab.distributed.context import DistributedContext


class Relay:
    """Gives every process the leader's batches, whole. Only the leader calls ``load``."""

    _data: Corpus | Images

    def __init__(self, load: Callable[[], Corpus | Images], team: DistributedContext) -> None:
        def read() -> tuple[int, dict[str, Any]]:
            self._data = load()
            return self._data.outputs, self._data.describe()

        self._team = team
        self.outputs, self._description = team.led(read)

    def describe(self) -> dict[str, Any]:
        return self._description

    def training_batches(self, batch_size: int, seed: int, skip: int = 0) -> Iterator[Batch]:
        return self._relayed(lambda: self._data.training_batches(batch_size, seed, skip))

    def held_out(self, split: str, batch_size: int, most: int) -> Iterator[Batch]:
        return self._relayed(lambda: self._data.held_out(split, batch_size, most))

    def _relayed(self, start: Callable[[], Iterator[Batch]]) -> Iterator[Batch]:
        batches = start() if self._team.leads else iter(())

        def draw() -> dict[str, Tensor]:
            parts = zip(Batch._fields, next(batches, ()), strict=False)
            return {name: part.contiguous().clone() for name, part in parts}  # views may overlap

        while parts := self._team.led_tensors(draw):
            yield Batch(**parts)
