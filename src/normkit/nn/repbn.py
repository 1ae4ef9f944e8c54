"""RepBN and its progressive form, PRepBN, from SLAB."""

from torch import Tensor, nn

from normkit._options import check_bool, check_float, check_fraction, check_int
from normkit.catalog import Recipe, register
from normkit.errors import unknown
from normkit.functional.statistics import upcast
from normkit.functional.tokens import Tokens, mean_square
from normkit.nn.batch_norm import BATCH_TRAITS, MaskedBatchNorm
from normkit.nn.core.base import Device, DType
from normkit.nn.core.passes import Pass
from normkit.nn.core.running import RunningNorm
from normkit.nn.layer_norm import LayerNorm
from normkit.nn.rms_norm import RMSNorm


@register(
    "repbn", paper="arXiv:2405.11582", checked_against="the authors' code", traits=BATCH_TRAITS
)
class RepBN(MaskedBatchNorm):
    """BatchNorm over tokens with a learned shortcut around it.

    ``y = BN(x) + alpha * x``, with :class:`MaskedBatchNorm` and one ``alpha``. In eval ``fold``
    removes it. From Guo et al. (2024), "SLAB".

    Example:
        >>> RepBN(1)(torch.tensor([[0.0], [100.0]])).round().tolist()
        [[-1.0], [101.0]]
    """

    def __init__(
        self,
        dim: int,
        *,
        eps: float = 1e-5,
        momentum: float = 0.1,
        alpha_init: float = 1.0,
        synchronize: bool = True,
        device: Device = None,
        dtype: DType = None,
    ) -> None:
        super().__init__(
            dim, eps=eps, momentum=momentum, synchronize=synchronize, device=device, dtype=dtype
        )
        self.alpha_init = check_float("alpha_init", alpha_init)
        self._learn(device, dtype, alpha=(1, alpha_init))


_FIRST_NORMS: dict[str, type[LayerNorm | RMSNorm]] = {"layernorm": LayerNorm, "rmsnorm": RMSNorm}


def _prepbn_recipe(width: int) -> Recipe:
    options = {"norm": "rmsnorm", "start_at_zero": True}
    return Recipe(
        options=dict.fromkeys(("attention", "mlp", "final"), options),
        note="from RMSNorm to a RepBN that starts at zero, over half of the run. Validation uses "
        "RepBN alone, and so means little before then",
    )


@register(
    "prepbn",
    paper="arXiv:2405.11582",
    checked_against="the authors' code",
    traits=BATCH_TRAITS,
    recipe=_prepbn_recipe,
)
class PRepBN(RunningNorm):
    """Move from LayerNorm to RepBN in the course of training.

    ``y = λ norm(x) + (1 - λ) repbn(x)``. ``λ`` is 1 in the warm-up, and then falls in a line from
    ``start_ratio`` to 0. Eval uses ``repbn`` alone whatever ``λ`` is, so it misleads until the end
    of the decay. From Guo et al. (2024), "SLAB". In the warm-up, RepBN's gradients are zero where
    theirs are absent, as DistributedDataParallel needs.

    Args:
        warmup_steps: Forward passes on ``norm`` alone.
        decay_steps: Forward passes until ``λ`` is 0. By default 300,000, or half an attached run.
        norm: ``"layernorm"`` or ``"rmsnorm"``.
        start_at_zero: RepBN's ``weight`` and ``alpha`` start at zero, as in the authors' language
            model.
        synchronize: Take statistics over all processes of ``torch.distributed``.

    Example:
        >>> PRepBN(2, eps=0.0)(torch.tensor([[3.0, 5.0], [8.0, 4.0]])).tolist()
        [[-1.0, 1.0], [1.0, -1.0]]
    """

    heir = "norm"

    def __init__(
        self,
        dim: int,
        *,
        warmup_steps: int = 0,
        decay_steps: int | None = None,
        start_ratio: float = 1.0,
        norm: str = "layernorm",
        eps: float = 1e-5,
        momentum: float = 0.1,
        start_at_zero: bool = False,
        synchronize: bool = True,
        device: Device = None,
        dtype: DType = None,
    ) -> None:
        super().__init__(dim, synchronize)
        if norm not in _FIRST_NORMS:
            raise unknown("first norm", norm, _FIRST_NORMS)
        self.warmup_steps = check_int("warmup_steps", warmup_steps, at_least=0)
        self.decay_steps = self._schedule("decay_steps", decay_steps, 300_000, 0.5, at_least=1)
        self.start_ratio = check_fraction("start_ratio", start_ratio)
        self.eps, self.start_at_zero = eps, check_bool("start_at_zero", start_at_zero)
        self.norm: nn.Module = _FIRST_NORMS[norm](dim, eps, device=device, dtype=dtype)
        self.repbn = RepBN(
            dim, eps=eps, momentum=momentum, synchronize=synchronize, device=device, dtype=dtype
        )
        if start_at_zero:
            self.repbn._learn(device, dtype, weight=(dim, 0), alpha=(1, 0))
        self._count(device)

    def normalize(self, x: Tensor) -> Tensor:
        return self.repbn(x)

    def in_training(self, rows: Tensor, this: Pass) -> Tensor:
        moved, counted = this.once(lambda: self._advance(rows.detach(), this.tokens))
        wide = this.tokens.tamed(upcast(rows))
        return self.norm(wide).lerp(self.repbn(wide, counted), moved.to(wide)).to(rows.dtype)

    def _advance(self, rows: Tensor, tokens: Tokens) -> tuple[Tensor, Tensor]:
        """Return ``1 - λ``, and the tokens that RepBN counts: none in the warm-up."""
        t = self.num_batches_tracked + 1
        decayed = (t - 1 - self.warmup_steps).to(self.repbn.running_var) / self.decay_steps
        moved = 1 - self.start_ratio + self.start_ratio * decayed.clamp_max(1)
        count, square = mean_square(rows, tokens)
        self.commit((count > 0) & square.isfinite().all(), num_batches_tracked=t)
        begun = (decayed >= 0).expand(rows.size(0))
        return moved * (decayed >= 0), begun if tokens.mask is None else begun & tokens.mask
