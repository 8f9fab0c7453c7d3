"""What a result found. Its sentence, its card in a report and its row of `findings` all come from this record."""

import math
from dataclasses import dataclass
from enum import StrEnum

FIGURES = ("estimate", "ci_low", "ci_high", "control", "p_value")


class Support(StrEnum):
    """The kinds of evidence, strongest first."""

    USED = "used"
    """The evidence test's own verdict."""
    EDITED = "edited"
    """An edit inside the model changed its output, and passed its test."""
    READ = "read"
    """Something was read from the activations, and passed its test."""
    NOT_SHOWN = "not shown"
    """A test was not passed."""
    DESCRIBED = "described"
    """It was measured, with no test."""

    @property
    def rank(self) -> int:
        return list(Support).index(self)


@dataclass(frozen=True)
class Finding:
    sentence: str
    """What was found, with its statistics."""
    support: Support = Support.DESCRIBED
    headline: str = ""
    """The same with no statistics, for a card in the report. Without one, the result is in the details only.

    The names of labels and marks are in backticks, since they can be words such as "a" or "last".
    """
    figure: str = ""
    """The number on that card, such as 63%."""
    of: str = ""
    """The rest of a sentence that starts with that number: what it is, with its interval and its control."""
    measure: str | None = None
    """What `estimate` is."""
    estimate: float | None = None
    ci_low: float | None = None
    ci_high: float | None = None
    control: float | None = None
    p_value: float | None = None
    limited_by: str | None = None
    """What kept it from being tested."""
    caveat: str = ""
    """What a reader of the headline and the figure still has to know."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "support", Support(self.support))
        for name in FIGURES:  # JSON has neither NaN nor NumPy's numbers
            value = getattr(self, name)
            object.__setattr__(
                self, name, None if value is None or not math.isfinite(value) else float(value)
            )

    @property
    def brief(self) -> str:
        """In one or two plain sentences, each on its own line."""
        if not self.headline:
            return self.sentence
        return f"{self.headline}\n{self.figure} {self.of}." if self.figure else self.headline

    @property
    def passed(self) -> bool | None:
        """None if there was no test."""
        return None if self.support is Support.DESCRIBED else self.support is not Support.NOT_SHOWN
