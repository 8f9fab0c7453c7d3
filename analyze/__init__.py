"""Analyses that need no model: the logit lens, probes and UMAP."""

from typing import TYPE_CHECKING

from ..schemas.lazy import exports

if TYPE_CHECKING:
    from .applying import apply_probe
    from .embedding import umap
    from .lensing import lens
    from .probe_result import FittedProbe, ProbeResult
    from .probing import probe
    from .result import Result

__all__ = ["FittedProbe", "ProbeResult", "Result", "apply_probe", "lens", "probe", "umap"]
__getattr__ = exports(
    __name__,
    {
        "applying": ["apply_probe"],
        "embedding": ["umap"],
        "lensing": ["lens"],
        "probe_result": ["FittedProbe", "ProbeResult"],
        "probing": ["probe"],
        "result": ["Result"],
    },
)
