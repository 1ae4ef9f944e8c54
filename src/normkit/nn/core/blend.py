"""A norm on its way to becoming another."""

from collections.abc import Container, Mapping

import torch
from torch import Tensor, nn

from normkit._model import masks
from normkit.errors import OptionError
from normkit.functional.tokens import Tokens
from normkit.nn.core.auxiliary import WithAuxiliaryLoss
from normkit.nn.core.base import Training
from normkit.nn.core.passes import pinned, require_a_graph
from normkit.nn.core.running import RunningNorm
from normkit.nn.core.sharding import accepts_shards
from normkit.nn.frozen_norm import FrozenNorm, deviations

_MOMENTUM = 0.1  # of the tracked standard deviation, as in the paper on LayerNorm removal


class Blend(RunningNorm, WithAuxiliaryLoss):
    """``y = (1 - share) old(x) + share new(x)``, in training and in eval.

    Both always run, so that the new layer's statistics are ready when its turn comes, and so that
    no parameter is unused under DistributedDataParallel.

    Args:
        window: The optimizer steps between which ``share`` rises from 0 to 1.
        follows: For a ``FrozenNorm``: each of its parameters, with the old norm's that it copies
            until its turn, and what to add to that.
        auxiliary_weight: Of a loss that pulls the tokens' standard deviations together.
    """

    is_blend = True  # tells find() not to look inside
    steps_taken: Tensor
    deviation: Tensor

    def __init__(
        self,
        dim: int,
        old: nn.Module,
        new: nn.Module,
        window: tuple[float, float],
        follows: Mapping[str, tuple[str, float]],
        auxiliary_weight: float,
        device: torch.device,
    ) -> None:
        super().__init__(dim, synchronize=True)
        self.old, self.new, self.training = old, new, old.training
        self.window, self.follows, self.auxiliary_weight = window, follows, auxiliary_weight
        self._count(device, "steps_taken")
        if isinstance(new, FrozenNorm):
            self.register_buffer("deviation", new.deviation.clone())

    @property
    def weight(self) -> Tensor:
        """Parents read a norm's weight to learn its dtype."""
        return self.old.weight  # type: ignore[return-value]

    def share(self) -> Tensor:
        begin, end = self.window
        return torch.where(
            self.steps_taken >= end, 1.0, (self.steps_taken - begin).clamp_min(0) / (end - begin)
        )

    @accepts_shards
    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        if self.training:
            self._watch(x, mask)
        # Hooks belong to this module, so the two layers are called beneath theirs.
        old, new = (
            layer.forward(x, mask) if isinstance(layer, RunningNorm) else layer.forward(x)
            for layer in (self.old, self.new)
        )
        return old.lerp(new.to(old.dtype), self.share().to(old.dtype))

    def local_axes(self, rank: int) -> Container[int]:
        return ()  # the old norm may be anything, and the auxiliary loss spans all tokens

    def _watch(self, x: Tensor, mask: Tensor | None) -> None:
        if self._surroundings.training.optimizer is None:
            raise OptionError(
                "A gradual replacement moves with an optimizer's steps, and none is attached. Call "
                "normkit.attach(model, optimizer), or give Trainer normkit.trainer_callback()."
            )
        frozen = self.new if isinstance(self.new, FrozenNorm) else None
        if frozen is None and not self.auxiliary_weight:
            return
        rows, shape = x.reshape(-1, self.dim), x.shape[:-1]
        this = self._open(rows, masks.exact_rows("Blend", mask, shape), shape)
        rows = this.tokens.select(rows if self.auxiliary_weight else rows.detach(), 1.0)
        eps, centred = (frozen.eps, frozen.center) if frozen else (1e-5, True)
        sizes = deviations(rows, eps, centred=centred)
        if frozen:
            this.once(lambda: self._follow_deviation(sizes, this.tokens))
        if self.auxiliary_weight:
            require_a_graph("the auxiliary loss")
            loss = self.auxiliary_weight * _unevenness(sizes, this.tokens.mask, shape)
            this.once(lambda: self.keep_loss(loss))

    def _follow_deviation(self, sizes: Tensor, tokens: Tokens) -> None:
        count, mean = tokens.means(sizes)
        moved = self.deviation.lerp(mean.to(self.deviation), _MOMENTUM)
        self.commit(pinned(count > 0), deviation=moved)

    def on_attach(self, training: Training) -> None:
        if training.optimizer is not None:
            trained = {p for group in training.optimizer.param_groups for p in group["params"]}
            old, new = set(self.old.parameters()), set(self.new.parameters())
            if old & trained and new and not new & trained:
                raise OptionError(
                    "The optimizer trains the old norms and not the new ones. Build it after "
                    "replace_gradually, from normkit.param_groups(model)."
                )
        super().on_attach(training)

    def after_step(self) -> None:
        if isinstance(self.new, FrozenNorm) and self.steps_taken <= self.window[0]:
            self.new.deviation.copy_(self.deviation)
            for name, (source, offset) in self.follows.items():
                target = self.new.get_parameter(name)
                target.copy_(self.old.get_parameter(source).view_as(target) + offset)
        self.steps_taken += 1

    def extra_repr(self) -> str:
        return "steps {:g} to {:g}".format(*self.window)


def _unevenness(sizes: Tensor, mask: Tensor | None, shape: torch.Size) -> Tensor:
    """Return ``mean((deviation - target)²)`` over real tokens.

    The target is the mean without each sequence's first token, whose standard deviation is far
    larger.
    """
    real = (torch.ones_like(sizes, dtype=torch.bool) if mask is None else mask).view(shape or -1)
    later = real & ((real.cumsum(-1) > 1) | (real.sum(-1, keepdim=True) == 1))
    target = Tokens(later.flatten()).means(sizes.detach())[1]
    return Tokens(mask).means((sizes - target).square())[1][0]
