"""torch's own optimizers, under the names by which ``compare`` sets the others against them."""

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from normkit.catalog import Recipe, register
from normkit.optim.core.base import RuleOptimizer
from normkit.optim.core.steps import Group, State, as_matrix

register(
    "adamw",
    torch.optim.AdamW,
    family="optimizer",
    summary="Adam with decoupled weight decay, from torch.",
    paper="arXiv:1711.05101",
    checked_against="nothing, as it is torch's own class",
    learning_rates=(0.002, 0.006, 0.02),
)


register(
    "sgd",
    torch.optim.SGD,
    summary="Stochastic gradient descent, from torch.",
    family="optimizer",
    paper="Sutskever et al. (2013)",
    checked_against="nothing, as it is torch's own class",
    learning_rates=(0.03, 0.1, 0.3),
    recipe=lambda width: Recipe(
        {"optimizer": {"momentum": 0.9, "nesterov": True}}, note="Nesterov momentum 0.9."
    ),
)


@register(
    "muon",
    family="optimizer",
    paper="arXiv:2502.16982",
    checked_against="torch.optim.Muon and AdamW",
    learning_rates=(0.01, 0.03, 0.1),
    recipe=lambda width: Recipe(note="Matrices step at AdamW's size, and the rest by AdamW."),
)
class MuonWithAdamW(RuleOptimizer):
    """torch's Muon for hidden matrices, and AdamW for the rest.

    Muon's steps are scaled to the size of AdamW's, so that one learning rate serves both.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        momentum: float = 0.95,
        weight_decay: float = 0,
    ) -> None:
        options = {"lr": lr, "momentum": momentum, "weight_decay": weight_decay}
        super().__init__(params, **options, betas=betas, eps=eps, matrix=True)

    def _update_(self, weight: Tensor, gradient: Tensor, state: State, group: Group) -> None:
        matrix = as_matrix(weight.detach())
        matrix.grad = as_matrix(gradient)
        options = {name: group[name] for name in ("lr", "momentum", "weight_decay")}
        muon = torch.optim.Muon([matrix], **options, adjust_lr_fn="match_rms_adamw")
        muon.state[matrix] = state  # so that schedulers and checkpoints see one optimizer
        muon.step()
