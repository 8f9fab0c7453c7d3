"""Where a user's own text is in a stored prompt, which may have a preamble or a chat template around it."""

import polars as pl

from ...schemas.manifest import Manifest
from ...system.errors import InputError

FRAMING = ("chat", "system", "prefix", "shots")


class OwnText:
    def __init__(self, manifest: Manifest) -> None:
        task = manifest.task
        self.known = bool(task.around) or not any(map(task.options.get, FRAMING))
        self.before, self.after = task.around or ("", "")

    def of(self, stored: str) -> str:
        """If that is not known, the whole prompt."""
        return stored[len(self.before) : len(stored) - len(self.after)]

    def of_column(self, stored: pl.Expr) -> pl.Expr:
        return stored.str.strip_prefix(self.before).str.strip_suffix(self.after)

    def as_stored(self, text: str | None, prompts: set[str]) -> str | None:
        """The one of `prompts` that a text is, or is the user's part of. A chat template may have trimmed it."""
        forms = [self.before + each + self.after for each in (text, text.strip())] if text else []
        return next((each for each in (text, *forms) if each in prompts), text)

    def agrees(self, text: str, stored: str) -> bool:
        own, text = self.of(stored).strip(), text.strip()
        return text in (own, stored.strip()) or (not self.known and text in own)

    def require_known(self) -> None:
        if not self.known:
            raise InputError(
                "This run does not record where your own text starts in its prompts, so words and spans cannot be "
                "placed. Mark by position, or extract again."
            )
