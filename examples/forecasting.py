"""Does a forecaster need RevIN, and which norm should it use inside?

    normkit compare --task examples/forecasting.py:task --variants original,none,revin,rmsnorm/revin

The series comes with statsmodels: weekly CO2 at Mauna Loa from 1958 to 2001 (Keeling and Whorf,
public domain). It rises throughout, so the years to forecast lie above all that was trained on.
"""

import torch
from statsmodels.datasets import co2
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import normkit

PAST, FUTURE = 104, 26  # weeks

ppm = torch.tensor(co2.load().data["co2"].interpolate().to_numpy(), dtype=torch.float32)
train_end, tune_end = int(0.7 * len(ppm)), int(0.85 * len(ppm))
scale = ppm[:train_end].std()
series = (ppm - ppm[:train_end].mean()) / scale


def windows(start: int, end: int) -> TensorDataset:
    """Pairs of a past and a future, whose futures all lie from `start` to `end`."""
    both = series[max(0, start - PAST) : end].unfold(0, PAST + FUTURE, 1)
    return TensorDataset(both[:, :PAST], both[:, PAST:])


class Forecaster(nn.Module):
    def __init__(self, blocks: int = 2, width: int = 64) -> None:
        super().__init__()
        self.embed = nn.Linear(PAST, width)
        self.blocks = nn.ModuleList(
            nn.Sequential(
                nn.LayerNorm(width), nn.Linear(width, width), nn.GELU(), nn.Linear(width, width)
            )
            for _ in range(blocks)
        )
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, FUTURE)

    def forward(self, past: torch.Tensor) -> torch.Tensor:
        x = self.embed(past)
        for block in self.blocks:
            x = x + block(x)
        return self.head(self.norm(x))


def error_in_ppm(forecast: torch.Tensor, batch: list[torch.Tensor]) -> torch.Tensor:
    return scale * nn.functional.l1_loss(forecast, batch[1])


task = normkit.Task(
    model=Forecaster,
    train=DataLoader(windows(0, train_end), batch_size=32, shuffle=True, drop_last=True),
    # Neighbouring windows overlap, so tuning gets years of its own.
    tune=DataLoader(windows(train_end, tune_end), batch_size=256),
    validation=DataLoader(windows(tune_end, len(series)), batch_size=256),
    loss=error_in_ppm,
)

if __name__ == "__main__":
    print(normkit.compare(task, variants="original,none,revin,rmsnorm/revin"))
