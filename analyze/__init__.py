"""Analyses that need no model: the logit lens, probes, UMAP, attribution and attention."""

from typing import TYPE_CHECKING

from ..system.lazy import exports

if TYPE_CHECKING:
    from .circuits.attending import attention
    from .circuits.attribution import attribute
    from .common.result import Result
    from .lenses.logit_lens import lens
    from .probes.application import apply_probe
    from .probes.result import FittedProbe, ProbeResult
    from .probes.sweep import probe
    from .projections.umap import umap

__all__ = [
    "FittedProbe",
    "ProbeResult",
    "Result",
    "apply_probe",
    "attention",
    "attribute",
    "lens",
    "probe",
    "umap",
]
__getattr__ = exports(
    __name__,
    {
        "circuits.attending": ["attention"],
        "circuits.attribution": ["attribute"],
        "probes.application": ["apply_probe"],
        "projections.umap": ["umap"],
        "lenses.logit_lens": ["lens"],
        "probes.result": ["FittedProbe", "ProbeResult"],
        "probes.sweep": ["probe"],
        "common.result": ["Result"],
    },
)
