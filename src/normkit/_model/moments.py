"""Each channel's mean and variance over all of the data, while layers are corrected on the way."""

import collections
import contextlib
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from normkit._model.hooks import StopForward, around_forward
from normkit._model.inputs import Example
from normkit._model.masks import mask_of, real_rows
from normkit.errors import RewriteError
from normkit.functional.statistics import upcast
from normkit.report.terminal import Progress


def pooled(
    mean: Any, variance: Any, new_mean: Any, new_variance: Any, fraction: float
) -> tuple[Any, Any]:
    """Return the mean and biased variance of two groups together (Chan et al., 1979).

    They are tensors or arrays. The new group holds ``fraction`` of all the values.
    """
    shift = new_mean - mean
    within = variance + fraction * (new_variance - variance)
    return mean + fraction * shift, within + fraction * (1 - fraction) * shift**2


class Observer:
    """Pools the values that enter or leave a module. A subclass acts on them in :meth:`correct`.

    Attributes:
        mean, variance: Of all values so far, in float64. The variance is the biased one.
    """

    def __init__(self, module: nn.Module, axis: int, *, on_output: bool) -> None:
        self.module, self.axis, self.on_output = module, axis, on_output
        self.reset()

    def reset(self) -> None:
        self.count = 0
        self.mean = self.variance = torch.zeros((), dtype=torch.float64, device="cpu")

    def add(self, rows: Tensor) -> None:
        """Unlike an average of batches' variances, this keeps the variance between batches."""
        variance, mean = (values.cpu().double() for values in self.summarize(rows))
        self.count += len(rows)
        fraction = len(rows) / self.count
        self.mean, self.variance = pooled(self.mean, self.variance, mean, variance, fraction)

    def summarize(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        return torch.var_mean(upcast(rows), 0, correction=0)

    def correct(self, x: Tensor) -> Tensor:
        """Act on what is known so far, and return what the next layer gets in place of ``x``."""
        return x


def measure(
    model: nn.Module,
    observers: Mapping[str, Observer],
    examples: Iterable[Example],
    *,
    exact: bool = False,
    progress: bool,
) -> list[str]:
    """Pass the data through the model in eval mode. Name the observers that it reached, in order.

    In one pass, an observer sees the earlier ones' corrections as they stand at each batch. With
    ``exact``, each later observer then gets a pass of its own, behind their final ones.
    """
    examples = list(examples) if exact else examples
    session = _Session(model, observers)
    with Progress(len(observers) if exact else None, visible=progress) as bar, session.hooks():
        for index, example in enumerate(examples, 1):
            bar.update(0, f"Measuring batch {index}")
            session.run(example)
        reached = [name for name in session.most_calls if observers[name].count]
        for index, name in enumerate(reached[1:] if exact else (), 1):
            bar.update(index, f"Measuring {name}")
            observers[name].reset()
            session.only = name
            for example in examples:
                session.run(example)
    for name in reached:
        if observers[name].count < 2 or not observers[name].variance.isfinite().all():
            raise RewriteError(
                f"Cannot measure {name!r}: it gets inf or NaN, or only one value per channel. Give "
                "other data, or more. The model is unchanged."
            )
    return reached


class _Session:
    def __init__(self, model: nn.Module, observers: Mapping[str, Observer]) -> None:
        self._model, self._observers = model, observers
        self._calls: collections.Counter[str] = collections.Counter()
        self._padding: Tensor | None = None
        self.most_calls: collections.Counter[str] = collections.Counter()  # in any one pass
        self.only: str | None = None

    def hooks(self) -> contextlib.AbstractContextManager[None]:
        def entering(name: str, args: Any, kwargs: Any) -> None:
            if not (observer := self._observers[name]).on_output:
                x = (*args, *kwargs.values())[0]
                self._see(name, x, mask_of(observer.module, args, kwargs))

        def leaving(name: str, output: Tensor) -> Tensor | None:
            return self._see(name, output, None) if self._observers[name].on_output else None

        modules = ((name, observer.module) for name, observer in self._observers.items())
        return around_forward(modules, entering, leaving)

    def run(self, example: Example) -> None:
        self._calls, self._padding = collections.Counter(), example.padding(self._model)
        with contextlib.suppress(StopForward):
            example.run_or_explain(self._model)
        self.most_calls |= self._calls

    def _see(self, name: str, x: Tensor, mask: Tensor | None) -> Tensor:
        observer = self._observers[name]
        self._calls[name] += 1
        if self.only in (None, name):
            rows = real_rows(x, observer.axis, self._padding if mask is None else mask)
            if len(rows):
                observer.add(rows)
        x = observer.correct(x) if observer.count else x
        if self.only == name and self._calls[name] == self.most_calls[name]:
            raise StopForward
        return x


def spread(vector: Tensor, x: Tensor, axis: int) -> Tensor:
    """Shape one value per channel so that it broadcasts against ``x``."""
    return vector.reshape(-1, *[1] * (x.dim() - 1 - axis % x.dim()))
