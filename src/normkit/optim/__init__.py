"""Optimizers that normalize, and what a training loop needs to know about norms."""

from normkit._exports import publish
from normkit.optim import baselines  # noqa: F401 (it registers torch's optimizers)
from normkit.optim.adamp import SGDP, AdamP
from normkit.optim.adaptive_clipping import clip_grad_adaptive_
from normkit.optim.attaching import Attachment, attach
from normkit.optim.auon import AuON
from normkit.optim.conda import Conda
from normkit.optim.core.base import RuleOptimizer
from normkit.optim.effective_rate import effective_lr
from normkit.optim.gradnorm import GradNorm
from normkit.optim.gradnorm_lorp import GradNormLoRP
from normkit.optim.groups import param_groups
from normkit.optim.normalize_and_project import NormalizeAndProject
from normkit.optim.sinkgd import MultiNorm, SinkGD
from normkit.optim.swan import SWAN
from normkit.optim.trainer import trainer_callback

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
    "RuleOptimizer",
    "SinkGD",
    "attach",
    "clip_grad_adaptive_",
    "effective_lr",
    "param_groups",
    "trainer_callback",
]

publish(__name__)
