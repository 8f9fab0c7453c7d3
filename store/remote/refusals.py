"""What the Hub means when it refuses a request: how long to wait, or what to tell the user."""

import re
from dataclasses import dataclass
from typing import Any

from ...system.errors import StoreError
from .base import Absent, Overtaken

SECONDS = {"second": 1, "minute": 60, "hour": 3600, "day": 86_400}


@dataclass(frozen=True)
class Refusal:
    cause: BaseException
    status: int | None
    reason: str
    """In the Hub's own words, if it gave any."""
    headers: Any

    @classmethod
    def of(cls, error: BaseException) -> "Refusal":
        cause: Any = error
        while getattr(cause, "response", None) is None and cause.__cause__:
            cause = cause.__cause__
        if (response := getattr(cause, "response", None)) is None:  # the Xet client's errors are only text
            status = 429 if "429 Too Many Requests" in str(cause) else None
            reason, headers = str(cause) or type(cause).__name__, {}
        else:
            status, headers = response.status_code, response.headers
            reason = getattr(cause, "server_message", None) or ""
        return cls(cause, status, " ".join(reason.split())[:2000].rstrip("."), headers)

    @property
    def is_local(self) -> bool:
        """A fault of this machine's disk."""
        from_system = isinstance(self.cause, OSError) and bool(self.cause.errno)
        return from_system and not isinstance(self.cause, ConnectionError | TimeoutError)

    @property
    def may_pass(self) -> bool:
        return self.status in (None, 408, 409) or self.status >= 500  # 409: a commit is under way

    @property
    def wait(self) -> int:
        """Seconds until a rate limit lifts. Only the message tells of the limit on commits."""
        from huggingface_hub.utils import parse_ratelimit_headers

        waits = []
        if told := re.search(r"retry this action in \D*(\d+) (second|minute|hour|day)", self.reason):
            waits.append(int(told[1]) * SECONDS[told[2]])
        if (window := parse_ratelimit_headers(self.headers)) and not window.remaining:
            waits.append(window.reset_in_seconds)
        if (after := self.headers.get("Retry-After", "")).isdecimal() and int(after):
            waits.append(int(after))
        return max(waits, default=60) + 1

    def __str__(self) -> str:
        return ": ".join(str(part) for part in (self.status, self.reason) if part)

    def explain(self, url: str, file: str | None) -> StoreError:
        if self.status == 412:
            return Overtaken(f"{url} changed during the push.")
        if self.status == 404:
            return Absent(f"The Hub has no {file}: {url}." if file else f"The Hub has no {url} ({self}).")
        if self.status == 429 or self.may_pass:
            return StoreError(f"The Hub failed ({self}). Run the same command again to resume.")
        if re.search("storage (limit|pattern|space|quota)", self.reason, re.IGNORECASE):
            cure = "Once the account has room, the same command resumes."
        elif self.status in (401, 403) and not re.search("limit (reached|exceeded)", self.reason):
            cure = (
                "Check the name, and run `hf auth login` with a token that may read it, "
                "or write to it for a push."
            )
        else:
            cure = "Once that is mended, the same command resumes."
        return StoreError(f"The Hub refused a request for {url} ({self}). {cure}")
