"""The result of a diagnosis, and its stored format."""

import dataclasses
import json
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from torch import nn

from normkit._files import write_atomically
from normkit._storage import finite_only
from normkit.diagnostics import report
from normkit.diagnostics.checks import norms, signal
from normkit.diagnostics.checks.findings import Finding
from normkit.diagnostics.measurement import Measurement
from normkit.diagnostics.statistics.signal import Row
from normkit.report import page, terminal

FORMAT_VERSION = 1

_RULES = (  # the gravest first
    signal.non_finite,
    signal.non_finite_gradients,
    norms.running_statistics,
    signal.float16_headroom,
    norms.float16_squares,
    norms.eps_dominates,
    norms.dead_gains,
    signal.massive_activations,
    signal.outlier_channels,
    signal.variance_growth,
    signal.idle_blocks,
    signal.uneven_gradients,
    signal.attention_collapse,
    norms.slow_norms,
)


@dataclass(repr=False, eq=False)
class Diagnosis:
    """What :func:`normkit.diagnose` measured. It prints as a table, and shows in a notebook.

    Each list holds flat records in order of depth, ready for a data frame. A value is None where
    it does not apply. ``docs/diagnose.md`` defines them all.

    Attributes:
        norms: One for each call of a norm.
        stream: The residual stream as it starts and after each sum; without any, each norm's input.
        blocks: One for each call of a block. ``block`` in the other records is an index into this.
        first_non_finite: The first layer with a NaN or an infinity, if there is one.
    """

    model: str
    training: bool
    batches: int
    norms: list[Row]
    stream: list[Row]
    blocks: list[Row]
    massive_activations: list[Row]
    outlier_channels: list[Row]
    attention: list[Row]
    curves: list[Row]
    gradient_norm: float | None
    first_non_finite: Row | None
    time: Row | None = None
    notes: list[str] = field(default_factory=list)

    @classmethod
    def _of(cls, model: nn.Module, measurement: Measurement) -> Self:
        name = getattr(model, "name_or_path", "") or type(model).__name__
        self = cls(str(name), measurement.training, measurement.batches, **measurement.tables())
        if not measurement.masks_fit:
            self.notes.append(
                "A mask did not line up with the tokens in some layers, so any padding counts "
                "there. Batches without padding avoid that."
            )
        return self

    @property
    def findings(self) -> list[Finding]:
        """What deserves a look, the gravest first."""
        return [finding for rule in _RULES if (finding := rule(self))]

    def to_dict(self) -> dict[str, Any]:
        """Return all of it as plain data. NaN and infinity become None, as JSON has neither."""
        findings = [dataclasses.asdict(finding) for finding in self.findings]
        return finite_only({"format_version": FORMAT_VERSION, **vars(self), "findings": findings})

    def to_json(self, path: str | os.PathLike[str]) -> None:
        write_atomically(Path(path), json.dumps(self.to_dict(), indent=1) + "\n")

    def to_html(self, path: str | os.PathLike[str]) -> None:
        """Write the findings, plots and tables as one self-contained page."""
        write_atomically(Path(path), page.document(*report.report(self)))

    def _repr_html_(self) -> str:
        return page.fragment(*report.report(self))

    def __repr__(self) -> str:
        return terminal.sections_to_text(report.sections(self))
