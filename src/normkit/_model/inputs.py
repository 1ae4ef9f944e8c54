"""Running a model on an example without leaving a trace, and comparing what comes out."""

import contextlib
import copy
import math
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor, nn

from normkit.errors import RewriteError


@dataclass(frozen=True)
class Example:
    """The arguments of one call."""

    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]

    @classmethod
    def of(cls, given: Any) -> Self:
        """Accept a tensor, a tuple of arguments or a mapping of keyword arguments."""
        if isinstance(given, cls):
            return given
        if given is None:
            raise RewriteError(
                "This rewrite needs an example: a tensor, a tuple of arguments or a dict of "
                "keyword arguments that the model accepts."
            )
        if isinstance(given, Mapping):
            return cls((), dict(given))
        return cls(given if isinstance(given, tuple) else (given,), {})

    def run(self, model: nn.Module, *, training: bool = False, under: Any = None) -> list[Tensor]:
        """Return every tensor in the model's output. Random draws are the same each time."""
        fresh = self.copy()
        with undisturbed(model, training=training), under or contextlib.nullcontext():
            return tensors_in(model(*fresh.args, **fresh.kwargs))

    def copy(self) -> Self:
        """A model may change its input in place, or append to a cache that it is given."""
        return type(self)(_copied(self.args), _copied(dict(self.kwargs)))

    def run_or_explain(self, model: nn.Module, **options: Any) -> list[Tensor]:
        try:
            return self.run(model, **options)
        except Exception as error:
            wanted = "a tensor, a tuple of arguments or a dict of keyword arguments that it accepts"
            two_inputs = getattr(getattr(model, "config", None), "is_encoder_decoder", False)
            if two_inputs and not any(name.startswith("decoder_") for name in self.kwargs):
                wanted += "; an encoder-decoder needs decoder_input_ids too"
            raise RewriteError(
                f"The model fails on the example ({summarize(error)}). Give {wanted}. "
                "The model is unchanged."
            ) from error


@contextlib.contextmanager
def undisturbed(model: nn.Module, *, training: bool = False) -> Iterator[None]:
    """Fix the mode and the random state, without gradients, and put everything back afterwards."""
    modes = [(module, module.training) for module in model.modules()]
    buffers = [(buffer, buffer.clone()) for buffer in model.buffers()] if training else []
    gpus = list({p.device for p in model.parameters() if p.device.type == "cuda"})
    with contextlib.ExitStack() as stack:
        # Under inference mode composite operations stay whole, and a recording would differ.
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.no_grad())
        stack.enter_context(torch.random.fork_rng(gpus))
        if "torch._dynamo" in sys.modules:
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        torch.default_generator.manual_seed(0)
        for gpu in gpus:
            torch.cuda.default_generators[gpu.index].manual_seed(0)
        try:
            for module, mode in modes:  # not train(), which some modules override to merge weights
                if mode != training:
                    module.training = training
            yield
        finally:
            for module, mode in modes:
                if module.training != mode:
                    module.training = mode
            for buffer, values in buffers:
                buffer.data.copy_(values)  # unseen by autograd: a backward may be still to come


def summarize(error: BaseException) -> str:
    first_line = str(error).strip().partition("\n")[0].rstrip(".")
    return f"{type(error).__name__}: {first_line[:300]}"


def tensors_in(value: Any, seen: set[int] | None = None) -> list[Tensor]:
    """Return the tensors in nested containers and plain objects, such as a key-value cache."""
    seen = set() if seen is None else seen
    if isinstance(value, Tensor):
        return [value]
    if id(value) in seen or isinstance(value, nn.Module | type) or callable(value):
        return []
    seen.add(id(value))
    if isinstance(value, Mapping):
        parts = list(value.values())
    elif isinstance(value, list | tuple):
        parts = list(value)
    else:
        parts = [getattr(value, name, None) for name in getattr(value, "__slots__", ())]
        parts += getattr(value, "__dict__", {}).values()
    return [tensor for part in parts for tensor in tensors_in(part, seen)]


def _copied(value: Any) -> Any:
    with torch.inference_mode(False):
        clones = {id(tensor): tensor.detach().clone() for tensor in tensors_in(value)}
        try:
            return copy.deepcopy(value, clones)
        except (TypeError, copy.Error):  # something that cannot be copied is passed as it is
            return value


def relative_error(actual: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    """Return the largest change in any tensor, as a share of that tensor's largest value."""
    if [tensor.shape for tensor in actual] != [tensor.shape for tensor in expected]:
        return math.inf
    worst = 0.0
    for new, old in zip(actual, expected, strict=True):
        change = size = 0.0
        for after, before in zip(*(t.flatten().split(1 << 16) for t in (new, old)), strict=True):
            # A mask's inf, or its stand-in, must stay as it is and must not set the scale.
            limit = torch.finfo(old.dtype).max / 2 if old.is_floating_point() else math.inf
            after, before = after.cpu().double(), before.cpu().double()
            ordinary = before.abs() < limit
            moved = (after - before).abs().masked_fill(after == before, 0)
            moved = moved.masked_fill(after.isnan() & before.isnan(), 0).nan_to_num(math.inf)
            if before.numel():
                change = max(change, moved.max().item())
                size = max(size, before.abs().masked_fill(~ordinary, 0).max().item())
        worst = max(worst, change / size if size else change)
    return worst
