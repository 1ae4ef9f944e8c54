"""Rewards for the steps of an agent's trajectory."""

from torch import Tensor

from normkit._model.masks import exact_rows
from normkit._options import check_float
from normkit.catalog import register
from normkit.errors import InputError
from normkit.functional.checks import check_input
from normkit.functional.statistics import upcast
from normkit.scores.logits import check_tensor


@register(
    "renorm_rewards",
    family="scores",
    paper="Hybrid Reward Normalization for Process-supervised Non-verifiable Agentic Tasks",
    checked_against="a reading of the authors' code",
)
def renorm_rewards(
    process: Tensor, outcome: Tensor, mask: Tensor | None = None, beta: float = 1.0
) -> Tensor:
    """Return ``process + outcome - beta`` for each step, so that no step pays for a wrong answer.

    With ``beta=1`` the steps of a correct trajectory earn from 0 to 1, and those of a wrong one
    from -1 to 0. No batch statistic is involved. This is ReNorm, from "Hybrid Reward Normalization
    for Process-supervised Non-verifiable Agentic Tasks", after a reading of its authors' code.

    Args:
        process: ``(batch, steps)``. A judge's scores, from 0 to 1.
        outcome: ``(batch,)``. 1 for a correct trajectory and 0 for a wrong one.
        mask: ``(batch, steps)``, true at real steps. The others earn 0.

    Example:
        >>> renorm_rewards(torch.tensor([[0.75], [0.75]]), torch.tensor([1, 0])).tolist()
        [[0.75], [-0.25]]
    """
    check_input("renorm_rewards", process)
    check_tensor("renorm_rewards", "outcome", outcome)
    if process.dim() != 2 or outcome.shape != process.shape[:1]:
        raise InputError(
            "renorm_rewards needs process of shape (batch, steps) and outcome of shape (batch,), "
            f"but got {tuple(process.shape)} and {tuple(outcome.shape)}. Give one outcome a row."
        )
    real_steps = exact_rows("renorm_rewards", mask, process.shape)
    wide = upcast(process)
    rewards = wide + (outcome.to(wide)[:, None] - check_float("beta", beta))
    if real_steps is not None:
        rewards = rewards.where(real_steps.view(process.shape).to(process.device), 0.0)
    return rewards.to(process.dtype)
