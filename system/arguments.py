"""Messages are written with flags. Outside the command line, they name Python's arguments instead."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

SWITCHES = {
    "bos",
    "center",
    "chat",
    "dry-run",
    "exact",
    "full",
    "keep",
    "nodes",
    "norm",
    "offload",
    "other-model",
    "overwrite",
    "predict",
    "public",
    "quotes",
    "random-init",
    "recompute",
    "skip-bad",
    "train",
    "truncate",
    "trust-remote-code",
    "with-readout",
}
RENAMED = {"from": "source"}
_LEFT_ALONE = r"""`[^`]*`|(?<!\w)'[^']*'|"[^"]*"|“[^”]*”|(?:midstream [a-z]+|: label|: extract) .*"""
"""Users' text, which is quoted, and whole commands."""
_VALUE = (
    r"""-?\d[\d,.-]*(?<![,.-])|'[^']*'|"[^"]*"|(?:all|last|mean|random|resample|zero|gradient|bfloat16)\b"""
    r"|(?!(?:alone|too|again|several|takes|ablates)\b)[\w=-]+(?:,\w+)*(?=[.,;:)](?:\s|$))"
)
"""The word after a flag is its value if it is a number, is quoted, is a common choice or ends the clause."""
_FLAG = re.compile(rf"{_LEFT_ALONE}|(?<![\w/\\=-])--(?P<name>[a-z][a-z-]*)(?: (?P<value>{_VALUE}))?")
_flags_as_typed = False


@contextmanager
def on_command_line() -> Iterator[None]:
    global _flags_as_typed
    before, _flags_as_typed = _flags_as_typed, True
    try:
        yield
    finally:
        _flags_as_typed = before


def for_caller(message: str) -> str:
    """In Python, `--test-where` is `test_where=`, `--at mean` is `at="mean"` and `--no-predict` is `predict=False`."""
    return message if _flags_as_typed else _FLAG.sub(_as_argument, message)


def _as_argument(match: re.Match[str]) -> str:
    if not (name := match["name"]):
        return match[0]
    value, switch = match["value"], name.removeprefix("no-")
    merely_named = switch == name and match.string.endswith(("other ", ", "), 0, match.start())
    if switch in SWITCHES and not merely_named:
        return f"{switch.replace('-', '_')}={switch == name}" + (f" {value}" if value else "")
    if value and not re.fullmatch(r"""-?\d+(\.\d+)?|['"].*|[A-Z]+""", value):
        value = f'"{value}"'
    return f"{RENAMED.get(name, name).replace('-', '_')}={value or ''}"
