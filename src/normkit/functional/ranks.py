"""The processes that share a layer's statistics, and the DTensors that they share."""

import sys
from typing import Any, NamedTuple

import torch
from torch import Tensor, distributed


class Ranks(NamedTuple):
    size: int = 1
    groups: tuple[Any, ...] = ()  # several where they lie on a mesh

    def sum(self, values: Tensor) -> Tensor:
        """Return the sum over all processes. Its gradient is the sum of theirs."""
        for group in self.groups if self.size > 1 else ():
            values = _Sum.apply(values, group)
        return values


def ranks_in(group: Any) -> Ranks:
    """Describe a process group; None means all processes, which may be this one alone."""
    if distributed.is_available() and distributed.is_initialized():
        return Ranks(distributed.get_world_size(group), (group,))
    return Ranks()


def is_sharded(x: object) -> bool:
    # Importing it is slow, and there can be no DTensor until something else has.
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(x, module.DTensor)


def gathered(x: Any) -> Any:
    """Return all of a DTensor, and anything else as it is. Every process must ask."""
    return x.full_tensor() if is_sharded(x) else x


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, group: Any) -> Tensor:
        ctx.group, total = group, values.clone(memory_format=torch.contiguous_format)
        distributed.all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(ctx: Any, d_total: Tensor) -> tuple[Tensor, None]:
        return _Sum.apply(d_total, ctx.group), None


def _dtensors() -> Any:
    return sys.modules["torch.distributed.tensor"]  # whoever made a DTensor has imported it


def own_part(x: Any, like: Any) -> Tensor:
    """Return this process's part of ``x``, when it is split as ``like`` is."""
    return x.redistribute(placements=like.placements).to_local() if is_sharded(x) else x


def split(whole: Tensor, like: Any) -> Tensor:
    """Undo ``gathered``, without communication."""
    if not is_sharded(like):
        return whole
    mesh, placements = like.device_mesh, like.placements
    spread = _dtensors().distribute_tensor(whole, mesh, placements, src_data_rank=None)
    part = spread.to_local()
    # torch 2.9 gives a view, which would keep every other process's part alive.
    return spread.clone() if part.untyped_storage().nbytes() > part.nbytes else spread


def joined(part: Tensor, like: Any) -> Tensor:
    """Undo :func:`own_part`."""
    return _dtensors().DTensor.from_local(
        part, like.device_mesh, like.placements, shape=like.shape, stride=like.stride()
    )
