"""The processes of one comparison, and how they come to agree.

The first process leads: it alone reads the data, writes the output folder and prints. Whatever
decides the next step reaches all processes through this module, so that none is left waiting.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, distributed

from normkit import errors
from normkit.errors import NormkitError

Value = TypeVar("Value")


@dataclass(frozen=True)
class DistributedContext:
    """By default, this process alone. Every process must make the same calls in the same order.

    Attributes:
        channel: A gloo group for all that is not the model's own traffic.
        is_restart: Whether torchrun has started the processes again after one of them died.
    """

    rank: int = 0
    size: int = 1
    channel: Any = None
    is_restart: bool = False

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def gather(self, own: Tensor) -> Tensor:
        """Stack every process's CPU tensor."""
        if self.size == 1:
            return own[None]
        parts = [torch.empty_like(own) for _ in range(self.size)]
        distributed.all_gather(parts, own, group=self.channel)
        return torch.stack(parts)

    def sum(self, *values: float) -> list[float]:
        """Sum each value over the processes. All get the same bits."""
        own = torch.tensor(values, dtype=torch.float64, device="cpu")
        return self.gather(own).sum(0).tolist()

    def any(self, holds: bool) -> bool:
        return self.sum(holds)[0] > 0

    def led(self, action: Callable[[], Value]) -> Value:
        """Have the leader call ``action``. All get its result, as JSON carries it, or its error."""
        if self.size == 1:
            return action()
        return json.loads(self._from_leader(lambda: json.dumps(action()).encode()))

    def led_tensors(self, action: Callable[[], dict[str, Tensor]]) -> dict[str, Tensor]:
        """Likewise, for contiguous tensors by name."""
        if self.size == 1:
            return action()
        return safetensors.torch.load(self._from_leader(lambda: safetensors.torch.save(action())))

    def _from_leader(self, action: Callable[[], bytes]) -> bytes:
        message, failure = b"", None
        if self.leads:
            try:
                message = action()
            except Exception as error:
                message, failure = json.dumps([type(error).__name__, str(error)]).encode(), error
        header = torch.tensor([len(message), failure is not None], device="cpu")
        distributed.broadcast(header, 0, group=self.channel)
        length, has_failed = header.tolist()
        buffer = bytearray(message if self.leads else length)
        distributed.broadcast(torch.from_numpy(np.frombuffer(buffer, np.uint8)), 0, self.channel)
        if has_failed:
            raise failure or _same_error(*json.loads(buffer))
        return bytes(buffer)


def _same_error(kind: str, message: str) -> Exception:
    if kind in errors.__all__:
        return getattr(errors, kind)(message)
    return NormkitError(f"The first process failed. {kind}: {message}")
