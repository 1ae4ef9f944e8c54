"""Optimizers that normalize, and what a training loop needs to know about norms."""

from normkit._exports import publish
from normkit.optim import baselines  # noqa: F401 (it registers torch's optimizers)
from normkit.optim.attaching import Attachment, attach, trainer_callback
from normkit.optim.auon import AuON
from normkit.optim.balancing import GradNorm
from normkit.optim.clipping import clip_grad_adaptive_
from normkit.optim.effective_rate import NormalizeAndProject, effective_lr
from normkit.optim.groups import param_groups
from normkit.optim.projected import SGDP, AdamP
from normkit.optim.stateless import SWAN, MultiNorm, SinkGD
from normkit.optim.subspace import Conda, GradNormLoRP

__all__ = [
    "SGDP",
    "SWAN",
    "AdamP",
    "Attachment",
    "AuON",
    "Conda",
    "GradNorm",
    "GradNormLoRP",
    "MultiNorm",
    "NormalizeAndProject",
    "SinkGD",
    "attach",
    "clip_grad_adaptive_",
    "effective_lr",
    "param_groups",
    "trainer_callback",
]

publish(__name__)
