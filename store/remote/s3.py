"""A folder of an S3 bucket."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

from ...system.atomic import replacing
from ...system.errors import InputError, StoreError, first_line
from .base import THREADS, Absent, Overtaken, Remote, hash_file

T = TypeVar("T")


class Unsupported(StoreError):
    """The service lacks a feature of S3."""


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

    def read(self, name: str, start: int, size: int) -> bytes:
        def get(**options: Any) -> bytes:
            return self.client.get_object(**options)["Body"].read()

        return self._call(get, Key=self.prefix + name, Range=f"bytes={start}-{start + size - 1}")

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
                hash_file(path, "md5") == tag.strip('"')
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
