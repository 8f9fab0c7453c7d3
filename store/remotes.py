"""Places where stores are published: dataset repos on the Hugging Face Hub, and S3."""

import hashlib
import os
import re
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, partial
from pathlib import Path
from typing import Any, TypeVar

from ..catalog.files import remove, replacing, scratch_path
from ..schemas.errors import InputError, StoreError, first_line
from .console import say

T = TypeVar("T")
WAITS = (1, 2, 4, 8, 16, 32)
THREADS = 8


class Absent(StoreError):
    """The place has no such repo, revision or file."""


class Overtaken(StoreError):
    """Someone else has published there in the meantime."""


class Unsupported(StoreError):
    """The service lacks a feature of S3."""


def _hash(path: Path, algorithm: str, header: bytes = b"") -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(
            file, lambda: hashlib.new(algorithm, header, usedforsecurity=False)
        ).hexdigest()


class Remote(ABC):
    url: str

    @abstractmethod
    def download(self, name: str, path: Path) -> None:
        """Fetch a file into `path`, whole or not at all."""

    @abstractmethod
    def prepare(self, public: bool) -> None:
        """Make the place ready for a push, or refuse."""

    @abstractmethod
    def listing(self) -> dict[str, Callable[[Path], bool]]:
        """Each file that is there, with a test of whether a local file equals it."""

    @abstractmethod
    def version(self, name: str) -> str:
        """Something that changes whenever this file does."""

    @abstractmethod
    def send(self, files: Mapping[str, Path], deletions: Sequence[str] = (), over: str | None = None) -> None:
        """Upload files, the last of them last, and then delete others.

        Raises `Overtaken` if `over` is given and is no longer the version of the last file.
        """


class HubRemote(Remote):
    def __init__(self, repo: str, revision: str | None) -> None:
        from huggingface_hub import HfApi

        self.repo, self.revision, self.api = repo, revision, HfApi()
        self.url = f"hf://datasets/{repo}" + f"@{revision}" * bool(revision)

    @cached_property
    def commit(self) -> str | None:
        """Every file is read at one commit, so that a push by someone else cannot mix two versions."""
        return self._call(self.api.repo_info, revision=self.revision).sha

    def download(self, name: str, path: Path) -> None:
        staging = scratch_path(path)
        try:
            fetched = self._call(
                self.api.hf_hub_download,
                filename=name,
                revision=self.commit,
                cache_dir=staging,
                force_download=True,
            )
            with replacing(path) as scratch:
                os.replace(Path(fetched).resolve(), scratch)
        finally:
            remove(staging)

    def prepare(self, public: bool) -> None:
        self._call(self.api.create_repo, private=not public, exist_ok=True)
        private = self._call(self.api.repo_info).private  # the Hub ignores `private` for a repo that exists
        if not private and not public:
            raise StoreError(
                f"{self.repo} is already public, so nothing was pushed. Add --public, or choose another name."
            )
        if private and public:
            say(
                f"{self.repo} already exists as a private repo, and stays so. Change that in its settings on the Hub."
            )

    def listing(self) -> dict[str, Callable[[Path], bool]]:
        def same(entry: Any, path: Path) -> bool:
            if path.stat().st_size != entry.size:
                return False
            return (
                _hash(path, "sha256") == entry.lfs.sha256
                if entry.lfs
                else _hash(path, "sha1", b"blob %d\0" % entry.size) == entry.blob_id
            )

        entries = self._call(
            lambda *args, **kwargs: list(self.api.list_repo_tree(*args, recursive=True, **kwargs))
        )
        return {entry.path: partial(same, entry) for entry in entries if hasattr(entry, "size")}

    def version(self, name: str) -> str:
        return self.commit or ""

    def send(self, files: Mapping[str, Path], deletions: Sequence[str] = (), over: str | None = None) -> None:
        from huggingface_hub import CommitOperationAdd, CommitOperationDelete

        def commit(*args: Any, **kwargs: Any) -> None:  # an operation cannot be used twice
            operations = [
                *(CommitOperationAdd(name, path) for name, path in files.items()),
                *map(CommitOperationDelete, deletions),
            ]
            self.api.create_commit(
                *args, operations=operations, commit_message="Publish a midstream store", **kwargs
            )

        self._call(commit, parent_commit=over or None)

    def _call(self, function: Callable[..., T], **options: Any) -> T:
        """Call the Hub about this repo, waiting out what may pass and explaining what will not."""
        import httpx2
        from huggingface_hub import errors

        for wait in (*WAITS, None):
            try:
                return function(self.repo, repo_type="dataset", **options)
            except errors.OfflineModeIsEnabled:
                raise StoreError(f"Cannot reach {self.url} while HF_HUB_OFFLINE is set.") from None
            except (httpx2.HTTPError, OSError, RuntimeError, ValueError) as error:
                cause: Any = error
                while getattr(cause, "response", None) is None and cause.__cause__:
                    cause = cause.__cause__
                status = getattr(getattr(cause, "response", None), "status_code", None)
                if status in (401, 403):
                    raise StoreError(
                        f"The Hub refused access to {self.repo} ({status}). Check the name, and run `hf auth login` "
                        "with a token that may read it, or write to it for a push."
                    ) from None
                if status == 412:
                    raise Overtaken(f"{self.url} changed during the push.") from None
                if status == 404:
                    raise Absent(
                        f"The Hub has no {options.get('filename') or 'such repo or revision'}: {self.url}."
                    ) from None
                if (
                    isinstance(cause, OSError)
                    and cause.errno
                    and not isinstance(cause, ConnectionError | TimeoutError)
                ):
                    raise  # the local disk
                if wait is None or (
                    status != 409 and (status or 500) in range(400, 429)
                ):  # 409: a commit is under way
                    raise StoreError(
                        f"The Hub failed ({status or first_line(cause)}). Run the same command again to resume."
                    ) from None
                time.sleep(wait)
        raise AssertionError("unreachable")


class S3Remote(Remote):
    """Credentials and the endpoint come from the usual AWS settings."""

    def __init__(self, bucket: str, prefix: str) -> None:
        import boto3
        from botocore.config import Config

        self.bucket, self.prefix, self.url = bucket, prefix and f"{prefix}/", f"s3://{bucket}/{prefix}"
        session, config = boto3.Session(), Config(retries={"mode": "standard", "max_attempts": 6})
        if session.get_credentials() is None:  # a public bucket needs none
            from botocore import UNSIGNED

            config = config.merge(Config(signature_version=UNSIGNED))
        self.client = session.client("s3", config=config)

    def download(self, name: str, path: Path) -> None:
        with replacing(path) as scratch:
            self._call(self.client.download_file, Key=self.prefix + name, Filename=str(scratch))

    def prepare(self, public: bool) -> None:
        if public:
            raise InputError("--public is for the Hub. On S3, the bucket's policy decides who can read.")

    def listing(self) -> dict[str, Callable[[Path], bool]]:
        pages = self._call(
            lambda **options: list(self.client.get_paginator("list_objects_v2").paginate(**options)),
            Prefix=self.prefix,
        )
        return {
            entry["Key"].removeprefix(self.prefix): lambda path, tag=entry["ETag"]: (
                _hash(path, "md5") == tag.strip('"')
            )
            for page in pages
            for entry in page.get("Contents", [])
        }

    def version(self, name: str) -> str:
        try:
            return self._call(self.client.head_object, Key=self.prefix + name)["ETag"]
        except Absent:
            return ""

    def send(self, files: Mapping[str, Path], deletions: Sequence[str] = (), over: str | None = None) -> None:
        def put(name: str, **condition: str) -> None:  # in one piece, so that its ETag is its MD5
            with files[name].open("rb") as body:
                self._call(self.client.put_object, Key=self.prefix + name, Body=body, **condition)

        with ThreadPoolExecutor(THREADS) as pool:
            *others, last = files
            list(pool.map(put, others))
            try:
                put(last, **({} if over is None else {"IfMatch": over} if over else {"IfNoneMatch": "*"}))
            except Unsupported:
                put(last)
            list(
                pool.map(
                    lambda name: self._call(self.client.delete_object, Key=self.prefix + name), deletions
                )
            )

    def _call(self, function: Callable[..., T], **options: Any) -> T:
        from boto3.exceptions import Boto3Error
        from botocore.exceptions import BotoCoreError, ClientError

        try:
            return function(Bucket=self.bucket, **options)
        except (Boto3Error, BotoCoreError, ClientError) as error:
            status = (
                (getattr(error, "response", None) or {}).get("ResponseMetadata", {}).get("HTTPStatusCode")
            )
            if status == 501:
                raise Unsupported(f"S3 failed at {self.url}: {first_line(error)}.") from None
            if status in (409, 412):
                raise Overtaken(f"{self.url} changed during the push.") from None
            if status == 404:
                raise Absent(f"S3 has no s3://{self.bucket}/{options.get('Key', '')}.") from None
            raise StoreError(
                f"S3 failed at {self.url}: {first_line(error)}. Check the credentials, or run again to resume."
            ) from None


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
