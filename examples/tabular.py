"""Which norm should an MLP on a table use?

    normkit compare --task examples/tabular.py:task --norms original,none,layernorm,rmsnorm,dyt

The table comes with scikit-learn: 1,797 rows of 64 counts, each from one handwritten digit
(Alpaydin and Kaynak, UCI Machine Learning Repository, CC BY 4.0).
"""

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split

import normkit

features, labels = load_digits(return_X_y=True)
rows = TensorDataset(torch.tensor(features, dtype=torch.float32), torch.tensor(labels))
train, validation = random_split(rows, [0.6, 0.4], torch.Generator().manual_seed(0))


def make_model(blocks: int = 3, width: int = 64) -> nn.Module:
    """Since it takes `blocks` and `width`, a comparison can vary them."""
    layers: list[nn.Module] = []
    for inputs in [features.shape[1]] + [width] * (blocks - 1):
        layers += [nn.Linear(inputs, width), nn.BatchNorm1d(width), nn.ReLU()]
    return nn.Sequential(*layers, nn.Linear(width, 10))


def loss(logits: torch.Tensor, batch: list[torch.Tensor]) -> torch.Tensor:
    return nn.functional.cross_entropy(logits, batch[1], label_smoothing=0.1)


def accuracy(logits: torch.Tensor, batch: list[torch.Tensor]) -> torch.Tensor:
    return (logits.argmax(-1) == batch[1]).float().mean()


task = normkit.Task(
    model=make_model,
    train=DataLoader(train, batch_size=32, shuffle=True, drop_last=True),
    validation=DataLoader(validation, batch_size=256),
    loss=loss,
    metric=accuracy,
)

if __name__ == "__main__":
    print(normkit.compare(task, norms="original,none,layernorm,rmsnorm,dyt"))
