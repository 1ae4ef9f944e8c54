"""Counting the memory of a training step. Unlike a process's peak, the count is repeatable."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Self

from torch import Tensor, UntypedStorage, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.optim import Optimizer

from normkit.functional.ranks import is_sharded


class SavedTensors(saved_tensors_hooks):
    """Counts the bytes that autograd keeps for backward, each storage once."""

    def __init__(self, ignore: Iterable[Tensor] = ()) -> None:
        super().__init__(self._note, lambda tensor: tensor)
        self._ignored: set[UntypedStorage] = set()
        self._sizes: dict[int, int] = {}
        self._held: list[UntypedStorage] = []  # so that no address is used twice
        self.ignore(ignore)

    def ignore(self, tensors: Iterable[Tensor]) -> None:
        self._ignored |= {tensor.untyped_storage() for tensor in tensors if not is_sharded(tensor)}

    def __enter__(self) -> Self:  # type: ignore[override]
        super().__enter__()
        return self

    def __exit__(self, *exception: object) -> None:
        self._held.clear()
        super().__exit__(*exception)

    def _note(self, tensor: Tensor) -> Tensor:
        storage = tensor.untyped_storage()
        if storage not in self._ignored:
            self._sizes[storage.data_ptr()] = storage.nbytes()
            self._held.append(storage)
        return tensor.detach()  # the tensor itself would tie an output to its own graph

    @property
    def bytes(self) -> int:
        return sum(self._sizes.values())


@contextlib.contextmanager
def activations(model: nn.Module) -> Iterator[SavedTensors]:
    """Count all but the parameters, of which FSDP2 makes whole copies for each call."""
    saved = SavedTensors(ignore=model.parameters())
    with contextlib.ExitStack() as stack:
        for part in model.modules() if any(map(is_sharded, model.parameters())) else ():
            hook = part.register_forward_pre_hook(lambda own, _: saved.ignore(own.parameters()))
            stack.callback(hook.remove)
        yield stack.enter_context(saved)


def model_bytes(model: nn.Module) -> int:
    """Return the bytes of parameters, their gradients and buffers."""
    gradients = [parameter.grad for parameter in model.parameters() if parameter.grad is not None]
    return sum(tensor.nbytes for tensor in (*model.parameters(), *gradients, *model.buffers()))


def optimizer_bytes(optimizer: Optimizer) -> int:
    values = [value for state in optimizer.state.values() for value in state.values()]
    return sum(value.nbytes for value in values if isinstance(value, Tensor))
