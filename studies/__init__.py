"""The evidence test, the two papers, and the report."""

from typing import TYPE_CHECKING

from ..schemas.lazy import exports

if TYPE_CHECKING:
    from .precedence import study_precedence
    from .regression import study_regression
    from .reporting import report
    from .weighing import evidence

__all__ = ["evidence", "report", "study_precedence", "study_regression"]
__getattr__ = exports(
    __name__,
    {
        "precedence": ["study_precedence"],
        "regression": ["study_regression"],
        "reporting": ["report"],
        "weighing": ["evidence"],
    },
)
