"""Next-token prediction, for the experiments that change a model as it trains."""

from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor, nn

import normkit
from normkit.lab.data.corpus import Corpus

from .. import data
from ..training import Batch, fit, mean_loss


@dataclass
class Task:
    """Trains on one stream of tokens, and scores on another."""

    train: Tensor
    held_out: Tensor
    context: int
    batch_size: int

    def batches(self, count: int, seed: int) -> list[Batch]:
        windows = self.train.unfold(0, self.context + 1, 1)
        generator = torch.Generator().manual_seed(seed)
        starts = torch.randint(len(windows), (count, self.batch_size), generator=generator)
        return list(map(_next_tokens, windows[starts]))

    def inputs(self, count: int, seed: int) -> list[Tensor]:
        return [inputs for inputs, _ in self.batches(count, seed)]

    def score(self, model: nn.Module, batches: int) -> float:
        windows = self.held_out.unfold(0, self.context + 1, self.context)
        count = batches * self.batch_size
        chosen = windows[torch.arange(count) * len(windows) // count].split(self.batch_size)
        return mean_loss(model.eval(), map(_next_tokens, chosen))

    def fit(self, model: nn.Module, steps: int, rate: float, seed: int) -> nn.Module:
        torch.manual_seed(seed)
        groups = normkit.param_groups(model, weight_decay=0.1)
        optimizer = torch.optim.AdamW(groups, rate, betas=(0.9, 0.95), fused=True)
        return fit(model, optimizer, self.batches(steps, seed), steps, clip=1.0)


def byte_task(folder: Path) -> Task:
    """The text is split as ``compare`` splits it."""
    splits = Corpus(data.files(folder, data.TEXT), context=64).splits
    return Task(splits["train"].long(), splits["validation"].long(), context=64, batch_size=12)


def _next_tokens(windows: Tensor) -> Batch:
    return windows[:, :-1], windows[:, 1:]
