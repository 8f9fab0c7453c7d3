"""What the AUROC shows of a probe of two classes that its balanced accuracy hides."""

from typing import Any

INVERTED, SHIFTED = "inverted", "shifted"
GAIN = 0.1
"""A threshold has moved if another would score this much more."""


def best_threshold(auroc: float) -> float:
    """The least balanced accuracy that the best threshold can have.

    If no threshold has TPR - FPR above J, the area over the ROC curve is at least (1 - J)² / 2.
    """
    return 1 - ((1 - auroc) / 2) ** 0.5


def misreading(balanced_accuracy: float | None, auroc: dict[str, Any] | None) -> str | None:
    """For samples of another set than the probe was fitted on. `auroc` is that metric's row."""
    if balanced_accuracy is None or not auroc or auroc["ci_low"] is None:
        return None
    if auroc["ci_high"] < 0.5:
        return INVERTED
    moved = auroc["ci_low"] > 0.5 and best_threshold(auroc["score"]) >= balanced_accuracy + GAIN
    return SHIFTED if moved else None
