"""An imitation of Apple's MPS device, whose memory is really the CPU's.

    with imitated_mps() as device:
        normkit.fold(model.to(device), x.to(device))

Tensors that were moved or made there say that their device is ``mps:0``. As on a Mac, they cannot
be float64, cannot be mixed with CPU tensors other than scalars, and have no ``numpy()``.
``torch.mps.synchronize`` takes no argument, and is a mock that counts its calls.
"""

import contextlib
import weakref
from unittest import mock

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

MPS, CPU = torch.device("mps", 0), torch.device("cpu")

_aten, _plain = torch.ops.aten, torch._C.TensorBase
_storages = weakref.WeakSet()  # those on the device
_TAKE_CPU_TENSORS = {_aten.copy_, _aten.index, _aten.index_put, _aten.index_put_}
_TAKE_CPU_TENSORS |= {_aten._index_put_impl_}


def _is_there(x):
    with torch._C.DisableTorchFunction():
        return x.layout == torch.strided and _plain.untyped_storage(x) in _storages


def _put_there(x):
    with torch._C.DisableTorchFunction():
        if x.dtype in (torch.float64, torch.complex128):
            raise TypeError(
                "Cannot convert a MPS Tensor to float64 dtype as the MPS framework doesn't "
                "support float64. Please use float32 instead."
            )
        if x.layout == torch.strided and not x.is_meta:
            _storages.add(_plain.untyped_storage(x))
    return x


def _is_mps(device):
    return isinstance(device, str | torch.device) and torch.device(device).type == "mps"


def _in_backward():
    return torch._C._current_graph_task_id() != -1


class _Device(TorchDispatchMode):
    """Runs each operation on the CPU, and notes which results would lie on the device."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        with torch._C.DisableTorchFunction():
            given = [x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
            there = any(map(_is_there, given))
            if func.overloadpacket in _TAKE_CPU_TENSORS:
                there = _is_there(args[0])
            elif _in_backward():  # autograd makes its zeros where the memory really is
                pass
            elif there and any(x.dim() and x.numel() and not _is_there(x) for x in given):
                raise RuntimeError(
                    f"Expected all tensors to be on mps:0, but {func} found cpu too."
                )
        if _is_mps(kwargs.get("device")):
            kwargs["device"], there = CPU, True
        result = func(*args, **kwargs)
        for x in tree_leaves(result) if there else ():
            if isinstance(x, Tensor):
                _put_there(x)
        return result


class _Move(torch.autograd.Function):
    """A copy onto the device or off it."""

    @staticmethod
    def forward(ctx, x, there):
        ctx.there = there
        y = torch.empty_like(x, device="meta")
        y = torch.empty_strided(y.shape, y.stride(), dtype=x.dtype, device=CPU)
        return (_put_there(y) if there else y).copy_(x)

    @staticmethod
    def backward(ctx, gradient):
        return _Move.apply(gradient, not ctx.there), None


def _to(x, *args, copy=False, **kwargs):
    if args and isinstance(args[0], Tensor):
        args = (args[0].device, args[0].dtype, *args[1:])
    device, dtype, _, layout = torch._C._nn._parse_to(*args, **kwargs)
    options = {"dtype": dtype or x.dtype, "memory_format": layout or torch.preserve_format}
    if device is not None and device.type == "meta":
        return _plain.to(x, device, **options)
    if device is None or _is_mps(device) == _is_there(x):
        return _plain.to(x, copy=copy, **options)
    if _is_mps(device):
        return _Move.apply(_plain.to(x, **options), True)
    return _plain.to(_Move.apply(x, False), **options)


def _numpy(x, *, force=False):
    if _is_there(x) and not force:
        raise TypeError("can't convert mps:0 device type tensor to numpy. Use Tensor.cpu() first.")
    return _plain.numpy(x.cpu(), force=force)


def _from_data(make):
    def made(*args, device=None, **kwargs):
        if _is_mps(device):
            return make(*args, **kwargs).to(device)
        return make(*args, device=device, **kwargs)

    return made


@contextlib.contextmanager
def imitated_mps():
    tensor = {
        "device": property(lambda x: MPS if _is_there(x) else _plain.device.__get__(x)),
        "is_cpu": property(lambda x: x.device.type == "cpu"),
        "is_mps": property(_is_there),
        "to": _to,
        "cpu": lambda x: x.to(CPU),
        "numpy": _numpy,
        "new_tensor": lambda x, data, dtype=None, device=None: torch.tensor(
            data, dtype=dtype or x.dtype, device=device or x.device
        ),
    }
    mps = {
        "synchronize": mock.create_autospec(torch.mps.synchronize),
        "get_rng_state": lambda device="mps": torch.get_rng_state(),
        "set_rng_state": lambda state, device="mps": torch.set_rng_state(state),
    }
    from_data = {name: _from_data(getattr(torch, name)) for name in ("tensor", "as_tensor")}
    with (
        mock.patch.multiple(Tensor, **tensor),
        mock.patch.multiple(torch.mps, **mps),
        mock.patch.multiple(torch, **from_data),
        _Device(),
    ):
        yield MPS
