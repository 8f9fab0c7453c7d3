"""The errors that a user can cause or cure. The command line prints them without a traceback."""

from collections.abc import Iterable
from difflib import get_close_matches
from itertools import accumulate

from .arguments import for_caller
from .terminal import printable_lines

LONGEST_NAME, LONGEST_LIST = 128, 800


class MidstreamError(Exception):
    """The base of every error that midstream raises on purpose."""

    @property
    def message(self) -> str:
        """The same whoever called, for a result to keep. It may quote a user's text, and is bound for a terminal."""
        return printable_lines(super().__str__())

    def __str__(self) -> str:
        return for_caller(self.message)


class InputError(MidstreamError, ValueError):
    """An argument, a query or a user's file is wrong."""


class ModelError(MidstreamError):
    """A model cannot be loaded, is not supported, or fails a self-check."""


class OutOfMemory(ModelError):
    """The model, or the least work on it, does not fit. That says nothing about the model, so it is never a finding."""


class Diverged(ModelError):
    """Training has gone astray."""


class StoreError(MidstreamError):
    """A store cannot be opened or written as asked."""


class DamageError(StoreError):
    """A file of a store is missing or is not what was written."""


def listed(names: Iterable[object], near: object = "") -> str:
    """Names for a message: no more than fill some lines of a screen, and then those most like `near` first."""
    texts = [each if len(each) <= LONGEST_NAME else each[:LONGEST_NAME] + "…" for each in map(str, names)]
    if len(", ".join(texts)) <= LONGEST_LIST:
        return ", ".join(texts)
    texts = list(dict.fromkeys([*get_close_matches(str(near), texts[:10_000], 5), *texts]))
    count = sum(end <= LONGEST_LIST for end in accumulate(len(each) + 2 for each in texts))
    return ", ".join(texts[:count]) + f" and {len(texts) - count:,} more" * (count < len(texts))


def unknown(what: str, value: object, valid: Iterable[object]) -> InputError:
    """The error for a name that does not exist, listing those that do."""
    names = list(map(str, valid))
    alike = (each for each in names if each != str(value) and each.lower() == str(value).lower())
    meant = next((f" Did you mean {each!r}?" for each in alike), "")
    return InputError(
        f"Unknown {what} {value!r}. Choose from: {listed(names, value) or '(there are none)'}.{meant}"
    )


def require_choice(what: str, value: object, valid: Iterable[object]) -> None:
    choices = list(valid)
    if value not in choices:
        raise unknown(what, value, choices)


def require_at_least(minimum: int, **values: int | None) -> None:
    """Refuse any of the named whole-number options that is given and is below `minimum`."""
    for name, value in values.items():
        if value is not None and value < minimum:
            raise InputError(f"--{name.replace('_', '-')} must be at least {minimum}, not {value}.")


def message_of(error: BaseException) -> str:
    """For a result to keep, so that it does not depend on who called."""
    return error.message if isinstance(error, MidstreamError) else str(error)


def first_line(error: BaseException) -> str:
    """A library's error, cut down to fit inside one of ours."""
    lines = str(error).strip().splitlines()
    return lines[0][:300] if lines else type(error).__name__
