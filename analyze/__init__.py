"""Analyses that need no model: the logit lens, probes and UMAP."""

from typing import TYPE_CHECKING

from ..system.lazy import exports

if TYPE_CHECKING:
    from .common.result import Result
    from .lenses.logit_lens import lens
    from .probes.application import apply_probe
    from .probes.result import FittedProbe, ProbeResult
    from .probes.sweep import probe
    from .projections.umap import umap

__all__ = ["FittedProbe", "ProbeResult", "Result", "apply_probe", "lens", "probe", "umap"]
__getattr__ = exports(
    __name__,
    {
        "probes.application": ["apply_probe"],
        "projections.umap": ["umap"],
        "lenses.logit_lens": ["lens"],
        "probes.result": ["FittedProbe", "ProbeResult"],
        "probes.sweep": ["probe"],
        "common.result": ["Result"],
    },
)
