"""Places where stores are published: dataset repos on the Hugging Face Hub, and S3."""

import re

from ...system.errors import InputError
from .base import Remote
from .hub import HubRemote
from .s3 import S3Remote


def open_remote(location: str, revision: str | None = None) -> Remote:
    """`user/name`, `hf://datasets/user/name`, either with `@revision`, or `s3://bucket/path`."""
    if s3 := re.fullmatch(r"s3://([^/]+)/?(.*?)/*", location):
        if revision:
            raise InputError("--revision is for the Hub. S3 has none.")
        return S3Remote(s3[1], s3[2])
    if hub := re.fullmatch(r"(?:hf://datasets/)?(\w[\w.-]*/\w[\w.-]*)(?:@(.+?))?/?", location, re.ASCII):
        return HubRemote(hub[1], revision or hub[2])
    raise InputError(
        f"Cannot read the place {location!r}. Write user/name, hf://datasets/user/name or s3://bucket/path."
    )
