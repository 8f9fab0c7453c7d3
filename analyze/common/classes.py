"""A label's values as a user names them."""

from typing import Any

from ...schemas.examples import as_text
from ...system.errors import InputError, unknown


def parse_value(value: Any, classes: list[Any]) -> Any:
    """A label's value from the command line: one of the classes, or else a number."""
    if classes:
        matches = [each for each in classes if as_text(each) == as_text(value)]
        matches = matches or [each for each in classes if as_text(each).lower() == as_text(value).lower()]
        if len(matches) != 1:
            raise unknown("class", value, classes)
        return matches[0]
    try:
        return float(value)
    except ValueError:
        raise InputError(f"--value must be a number, not {value!r}.") from None


def class_toward(classes: list[Any], label: str, value: Any) -> Any:
    """The class to move toward: by default the last of two."""
    if len(classes) < 2:
        raise InputError(f"{label!r} has only one class, so it gives no direction.")
    if value is None and len(classes) > 2:
        raise InputError(f"{label!r} has {len(classes)} values. Name the one to move toward with --value.")
    return classes[-1] if value is None else parse_value(value, classes)
