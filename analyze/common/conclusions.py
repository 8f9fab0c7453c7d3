"""What a result comes to, in the plain words with which a report opens."""

from enum import IntEnum
from typing import NamedTuple


class Support(IntEnum):
    """The kinds of evidence, strongest first."""

    USED = 0
    """The evidence test's own verdict."""
    EDITED = 1
    """An edit inside the model changed its output, and passed its test."""
    READ = 2
    """Something was read from the activations, and passed its test."""
    NOT_SHOWN = 3
    """A test was not passed."""
    DESCRIBED = 4
    """It was measured, with no test."""


class Conclusion(NamedTuple):
    support: Support
    words: str
    """One sentence with no statistics. It says no more than the result's own `sentence`.

    The names of labels and marks are in backticks, since they can be words such as "a" or "last".
    """
    figure: str = ""
    """The number that it rests on, such as 63%."""
    of: str = ""
    """What that number is, with its control."""
