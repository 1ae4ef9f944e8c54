"""Normalization layers. Each is in the catalogue, so ``normkit.create`` builds it by name."""

from typing import TYPE_CHECKING

from normkit._exports import publish
from normkit.catalog import export_methods
from normkit.nn.placements.base import Placement as Placement
from normkit.nn.placements.base import placement as placement
from normkit.nn.placements.residual import Block as Block
from normkit.nn.placements.residual import Residual as Residual
from normkit.nn.placements.spherical import SphericalHead as SphericalHead
from normkit.nn.placements.spherical import SphericalMLP as SphericalMLP
from normkit.nn.running import token_mask as token_mask

if TYPE_CHECKING:  # type checkers cannot read the records
    from normkit.nn.batch import *  # noqa: F403
    from normkit.nn.conditional.attentive import *  # noqa: F403
    from normkit.nn.conditional.coloring import *  # noqa: F403
    from normkit.nn.conditional.equiangular import *  # noqa: F403
    from normkit.nn.conditional.heads import *  # noqa: F403
    from normkit.nn.conditional.hypernetwork import *  # noqa: F403
    from normkit.nn.conditional.message import *  # noqa: F403
    from normkit.nn.conditional.polynomial import *  # noqa: F403
    from normkit.nn.conditional.spatial import *  # noqa: F403
    from normkit.nn.conditional.style import *  # noqa: F403
    from normkit.nn.evolved import *  # noqa: F403
    from normkit.nn.frozen import *  # noqa: F403
    from normkit.nn.frugal import *  # noqa: F403
    from normkit.nn.gated import *  # noqa: F403
    from normkit.nn.online import *  # noqa: F403
    from normkit.nn.rescaling import *  # noqa: F403
    from normkit.nn.smoothed import *  # noqa: F403
    from normkit.nn.squashing import *  # noqa: F403
    from normkit.nn.standard import *  # noqa: F403
    from normkit.nn.vision.batch import *  # noqa: F403
    from normkit.nn.vision.divisive import *  # noqa: F403
    from normkit.nn.vision.ela import *  # noqa: F403
    from normkit.nn.vision.evonorm import *  # noqa: F403
    from normkit.nn.vision.positional import *  # noqa: F403
    from normkit.nn.vision.region import *  # noqa: F403
    from normkit.nn.vision.standard import *  # noqa: F403
    from normkit.nn.vision.style import *  # noqa: F403
else:
    __all__ = [
        "Block",
        "Placement",
        "Residual",
        "SphericalHead",
        "SphericalMLP",
        "placement",
        "token_mask",
        *export_methods(__name__),
    ]

publish(__name__)
