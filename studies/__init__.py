"""The evidence test, the two papers, and the report."""

from typing import TYPE_CHECKING

from ..system.lazy import exports

if TYPE_CHECKING:
    from .evidence_test.verdicts import evidence
    from .papers.precedence import study_precedence
    from .papers.regression import study_regression
    from .reports.report import report

__all__ = ["evidence", "report", "study_precedence", "study_regression"]
__getattr__ = exports(
    __name__,
    {
        "papers.precedence": ["study_precedence"],
        "papers.regression": ["study_regression"],
        "reports.report": ["report"],
        "evidence_test.verdicts": ["evidence"],
    },
)
