"""A process's part of a DTensor. This is slow to import, so it waits for the first DTensor."""

import math
from collections.abc import Container

import torch
from torch import Tensor
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from normkit.errors import InputError
from normkit.functional.feature_maps import CHANNELS_LAST
from normkit.functional.ranks import Ranks, gathered


class Part:
    """What one process computes of ``x``: its shard along ``local_axes``, and all along the rest.

    Everything here passes gradients, and gives those of one process on the whole of ``x``.
    """

    def __init__(self, x: DTensor, local_axes: Container[int]) -> None:
        self.mesh, self.shape = x.device_mesh, x.shape
        self._replicated = [Replicate()] * self.mesh.ndim
        # The axis that each dimension of the mesh cuts, in the input and then here.
        cuts = [p.dim % x.dim() if type(p) is Shard else None for p in x.placements]
        self._cuts = [axis if axis in local_axes else None for axis in cuts]
        self._given, self._kept = _placements(cuts), _placements(self._cuts)
        layout = CHANNELS_LAST.get(x.dim(), torch.contiguous_format)
        is_last = x.is_contiguous(memory_format=layout) and not x.is_contiguous()
        self._layout = layout if is_last else torch.contiguous_format

    def ranks(self) -> Ranks:
        """Return the processes that hold the other parts."""
        dims = [dim for dim, axis in enumerate(self._cuts) if axis is not None]
        size = math.prod([self.mesh.size(dim) for dim in dims])
        return Ranks(size, tuple(self.mesh.get_group(dim) for dim in dims))

    def of(self, tensor: Tensor) -> Tensor:
        """Return this part of a tensor that lines up with ``x``. A plain one is the whole."""
        for axis in self._cuts:
            if axis is not None and (tensor.dim() <= axis or tensor.size(axis) != self.shape[axis]):
                raise InputError(
                    f"A DTensor of shape {tuple(self.shape)}, sharded over axis {axis}, came with "
                    f"a tensor of shape {tuple(tensor.shape)}. Pass that whole, or as a DTensor, "
                    "and not this process's shard of it."
                )
        if not isinstance(tensor, DTensor) or tensor.device_mesh != self.mesh:
            tensor = DTensor.from_local(gathered(tensor), self.mesh, self._replicated)
        return _arrived(_placed(tensor, self._kept).to_local())

    def shared(self, parameter: Tensor) -> Tensor:
        """Return all of a tensor that every part reads. Its gradient is the sum of theirs."""
        parameter = gathered(parameter)
        if not (parameter.requires_grad and torch.is_grad_enabled()):
            return parameter
        terms = [Replicate() if axis is None else Partial() for axis in self._cuts]
        replica = DTensor.from_local(parameter, self.mesh, self._replicated)
        return replica.to_local(grad_placements=terms)

    def agreed(self, drawn: Tensor) -> Tensor:
        """Return the first process's random numbers."""
        return DTensor.from_local(drawn, self.mesh, self._replicated, run_check=True).to_local()

    def joined(self, y: Tensor) -> Tensor:
        """Return the DTensor of which ``y`` is this part, sharded as ``x`` is where it can be."""
        shape = torch.Size([self.shape[i] if i in self._cuts else n for i, n in enumerate(y.shape)])
        layout = self._layout if shape == self.shape else torch.contiguous_format
        # Shards may be uneven, so the whole's shape cannot be told from a part's.
        stride = torch.empty(shape, device="meta", memory_format=layout).stride()
        y = y.contiguous(memory_format=layout)
        if y.requires_grad and not torch.compiler.is_compiling():
            y.register_hook(_arrived)
        result = DTensor.from_local(y, self.mesh, self._kept, shape=shape, stride=stride)
        return _placed(result, self._given) if shape == self.shape else result


def replica(name: str, buffer: Tensor) -> Tensor:
    """Return a plain tensor that shares a buffer's memory, so that a layer can move it."""
    if not isinstance(buffer, DTensor):
        return buffer
    if not all(placement.is_replicate() for placement in buffer.placements):
        raise InputError(
            f"Every process needs all of a norm's {name}, but it is placed as {buffer.placements}. "
            "Replicate it, or leave it a plain tensor."
        )
    return buffer.to_local()


def _arrived(tensor: Tensor) -> Tensor:
    """Tensor-parallel linear layers hand on a transfer under way, which no kernel can read."""
    if torch.compiler.is_compiling() or not isinstance(tensor, AsyncCollectiveTensor):
        return tensor
    return tensor.clone() if tensor.requires_grad else tensor.wait()  # waiting cuts the graph


def _placements(cuts: list[int | None]) -> tuple[Placement, ...]:
    return tuple(Replicate() if axis is None else Shard(axis) for axis in cuts)


def _placed(x: DTensor, placements: tuple[Placement, ...]) -> DTensor:
    return x if x.placements == placements else x.redistribute(placements=placements)
