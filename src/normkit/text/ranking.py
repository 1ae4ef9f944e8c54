"""The learner that ranks candidates: a word's normal forms, or a document's phrases."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self, TypeAlias

import numpy as np
import numpy.typing as npt

from normkit.report import terminal

Array: TypeAlias = npt.NDArray[np.floating[Any]]
Stage: TypeAlias = Callable[[str], object]

_FOLDS = 10
_MEMBERS, _WIDTH = 4, 32
_BATCHES = 40  # an epoch, unless there are fewer groups
_EPOCHS, _LEARNING_RATE, _WEIGHT_DECAY = 15, 0.01, 1.0
_LEAST_SCALE = 0.5  # or standardizing would make a rare flag the loudest feature


class Group(NamedTuple):
    """Candidates that compete: a row of ``features`` each, and whether each is ``right``."""

    features: Array
    right: Sequence[bool]


@dataclass(frozen=True, eq=False)
class Ranker:
    """A sensible score and a learned correction: ``x[0] + relu(x @ hidden + bias) @ output``.

    The first feature is that score. The correction starts at zero, so a few examples move the
    ranking little. The loss is ListNet's: the cross-entropy of a softmax over each group, against
    equal probabilities for its right candidates. Several networks are trained apart and averaged,
    which makes one wider network.
    """

    hidden: Array
    bias: Array
    output: Array

    def scores(self, features: Array) -> Array:
        """Return a score for each row. Within a group, scores are log-odds."""
        return features[:, 0] + np.maximum(features @ self.hidden + self.bias, 0) @ self.output

    @classmethod
    def untrained(cls, features: int) -> Self:
        """Return the ranker that goes by the first feature alone."""
        return cls(*(np.zeros(shape, np.float32) for shape in ((features, 1), 1, 1)))

    @classmethod
    def fit(cls, groups: Sequence[Group], *, seed: int, stage: Stage) -> Self:
        """Learn from groups that each have a right candidate."""
        rows = np.concatenate([group.features for group in groups])
        mean, scale = rows.mean(0), np.maximum(rows.std(0), _LEAST_SCALE)
        random = np.random.default_rng(seed)
        parts = np.array_split(random.permutation(len(groups)), min(_BATCHES, len(groups)))
        batches = [_Batch.of([groups[index] for index in part], mean, scale) for part in parts]
        members = []
        for member in range(_MEMBERS):
            stage(f"Training network {member + 1} of {_MEMBERS}")
            members.append(_train(batches, random))
        hidden, bias, output = (np.concatenate(part, -1) for part in zip(*members, strict=True))
        # A feature that never varied has told nothing, and its weights are still the random ones.
        hidden *= (np.ptp(rows, axis=0) > 0)[:, None] / scale[:, None]
        return cls(hidden, bias - mean @ hidden, output / _MEMBERS)

    def to_json(self) -> dict[str, Any]:
        return {name: weights.tolist() for name, weights in vars(self).items()}

    @classmethod
    def from_json(cls, stored: dict[str, Any], features: int) -> Self:
        """Raise ValueError, TypeError or KeyError unless this ranks rows of ``features``."""
        hidden, bias, output = (np.array(stored[name], float) for name in cls.__annotations__)
        if bias.ndim != 1 or (hidden.shape, output.shape) != ((features, len(bias)), bias.shape):
            raise ValueError("the ranker's weights have the wrong shapes")
        if not all((np.abs(weights) < 1e6).all() for weights in (hidden, bias, output)):
            raise ValueError("the ranker's weights are out of range")
        return cls(*(weights.astype(np.float32) for weights in (hidden, bias, output)))


@contextlib.contextmanager
def stages(*, visible: bool) -> Iterator[Stage]:
    """Yield a function that shows what a fit is doing."""
    with terminal.Progress(None, visible=visible) as bar:
        yield lambda description: bar.update(0, description)


def held_out(count: int) -> Iterator[range]:
    """Yield the indices of each fold.

    Features that count labels are made for a fold from the other folds alone. Otherwise every
    right answer would have been seen before, and the ranker would learn to trust nothing else.
    """
    return (range(first, count, _FOLDS) for first in range(min(_FOLDS, count)))


class _Batch(NamedTuple):
    inputs: Array
    prior: Array
    target: Array
    starts: npt.NDArray[np.intp]
    sizes: npt.NDArray[np.intp]

    @classmethod
    def of(cls, groups: Sequence[Group], mean: Array, scale: Array) -> Self:
        rows = np.concatenate([group.features for group in groups])
        target = np.concatenate([np.divide(group.right, sum(group.right)) for group in groups])
        sizes = np.array([len(group.right) for group in groups])
        starts = sizes.cumsum() - sizes
        return cls((rows - mean) / scale, rows[:, 0], target.astype(np.float32), starts, sizes)

    def gradients(self, hidden: Array, bias: Array, output: Array) -> Iterable[Array]:
        active = np.maximum(self.inputs @ hidden + bias, 0)
        scores = self.prior + active @ output
        odds = np.exp(scores - np.maximum.reduceat(scores, self.starts).repeat(self.sizes))
        probabilities = odds / np.add.reduceat(odds, self.starts).repeat(self.sizes)
        error = (probabilities - self.target) / len(self.sizes)
        inner = (active > 0) * error[:, None]
        return self.inputs.T @ inner * output, inner.sum(0) * output, error @ active


def _train(batches: Sequence[_Batch], random: np.random.Generator) -> list[Array]:
    """Run AdamW, with a learning rate that falls linearly to zero."""
    features = batches[0].inputs.shape[1]
    hidden = random.normal(0, features**-0.5, (features, _WIDTH)).astype(np.float32)
    weights = [hidden, np.zeros(_WIDTH, np.float32), np.zeros(_WIDTH, np.float32)]
    moments = [(np.zeros_like(weight), np.zeros_like(weight)) for weight in weights]
    order = np.concatenate([random.permutation(len(batches)) for _ in range(_EPOCHS)])
    for step, index in enumerate(order, 1):
        learning_rate = _LEARNING_RATE * (1 - (step - 1) / len(order))
        gradients = batches[index].gradients(*weights)
        for weight, (first, second), gradient in zip(weights, moments, gradients, strict=True):
            first += 0.1 * (gradient - first)
            second += 0.01 * (gradient**2 - second)
            direction = first / (1 - 0.9**step) / (np.sqrt(second / (1 - 0.99**step)) + 1e-8)
            weight -= learning_rate * (direction + _WEIGHT_DECAY * weight)
    return weights
