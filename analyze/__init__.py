"""Analyses that need no model: the lenses, probes and their transfer, PCA, UMAP, attribution and attention."""

from typing import TYPE_CHECKING

from ..system.lazy import exports

if TYPE_CHECKING:
    from .circuits.attending import attention
    from .circuits.attribution import attribute
    from .common.result import Result
    from .lenses.logit_lens import lens
    from .lenses.tuning import tune_lens
    from .probes.application import apply_probe
    from .probes.result import FittedProbe, ProbeResult
    from .probes.sweep import probe
    from .projections.components import pca
    from .projections.umap import umap
    from .transfers.matrix import transfer

__all__ = [
    "FittedProbe",
    "ProbeResult",
    "Result",
    "apply_probe",
    "attention",
    "attribute",
    "lens",
    "pca",
    "probe",
    "transfer",
    "tune_lens",
    "umap",
]
__getattr__ = exports(
    __name__,
    {
        "circuits.attending": ["attention"],
        "circuits.attribution": ["attribute"],
        "probes.application": ["apply_probe"],
        "projections.components": ["pca"],
        "transfers.matrix": ["transfer"],
        "projections.umap": ["umap"],
        "lenses.logit_lens": ["lens"],
        "lenses.tuning": ["tune_lens"],
        "probes.result": ["FittedProbe", "ProbeResult"],
        "probes.sweep": ["probe"],
        "common.result": ["Result"],
    },
)
