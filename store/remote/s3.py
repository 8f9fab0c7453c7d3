"""A folder of an S3 bucket."""

from base64 import b64encode
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import urlsplit

from ...system.atomic import replacing
from ...system.errors import InputError, StoreError, first_line
from .base import THREADS, Absent, Overtaken, Remote, hash_file

T = TypeVar("T")
FOLDER_MARKERS = ("/", "_$folder$")
BAD_TOKENS = ("ExpiredToken", "InvalidToken", "TokenRefreshRequired")
AWS_HOSTS = (".amazonaws.com", ".amazonaws.com.cn")
"""Other services may reject the checksums that botocore adds by default."""
IN_ONE_PIECE, PIECE = 2**30, 2**26
"""A larger file goes up in pieces. One request can hold 5 GB, but would start again after any failure."""


class Unsupported(StoreError):
    """The service lacks a feature of S3."""


class S3Remote(Remote):
    """Credentials and the endpoint come from the usual AWS settings."""

    def __init__(self, bucket: str, prefix: str) -> None:
        self.bucket, self.prefix, self.url = bucket, prefix and f"{prefix}/", f"s3://{bucket}/{prefix}"

    @cached_property
    def client(self) -> Any:
        import boto3
        from botocore import UNSIGNED
        from botocore.config import Config
        from botocore.exceptions import BotoCoreError, ClientError

        config = Config(retries={"mode": "standard", "max_attempts": 6}, max_pool_connections=THREADS**2)
        try:
            session = boto3.Session()
            if credentials := session.get_credentials():
                credentials.get_frozen_credentials()  # some kinds are only read when first used
            else:  # a public bucket needs none
                config = config.merge(Config(signature_version=UNSIGNED))
            client = session.client("s3", config=config)
            if (urlsplit(client.meta.endpoint_url).hostname or "").endswith(AWS_HOSTS):
                return client
            checksums = dict.fromkeys(
                ("request_checksum_calculation", "response_checksum_validation"), "when_required"
            )
            return session.client("s3", config=config.merge(Config(**checksums)))
        except (BotoCoreError, ClientError, OSError, RuntimeError, ValueError) as error:
            raise InputError(
                f"The AWS settings cannot be used for {self.url} ({first_line(error)}). Check AWS_PROFILE, "
                "the other AWS_ variables, and the files in ~/.aws."
            ) from None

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

    def begin(self, card: str) -> None:
        """S3 takes any card, and needs nothing first."""

    def listing(self) -> dict[str, Callable[[Path], bool]]:
        def same(entry: dict[str, Any], path: Path) -> bool:
            if path.stat().st_size != entry["Size"]:
                return False
            if (md5 := hash_file(path, "md5")) == entry["ETag"].strip('"'):
                return True
            with suppress(Absent):  # in pieces, or under SSE-KMS, an ETag is no MD5, so `send` notes it
                metadata = self._call(self.client.head_object, Key=entry["Key"]).get("Metadata", {})
                return md5 in (value for key, value in metadata.items() if key.lower() == "md5")
            return False

        pages = self._call(
            lambda **options: list(self.client.get_paginator("list_objects_v2").paginate(**options)),
            Prefix=self.prefix,
        )
        return {
            entry["Key"].removeprefix(self.prefix): partial(same, entry)
            for page in pages
            for entry in page.get("Contents", [])
            if entry["Size"] or not entry["Key"].endswith(FOLDER_MARKERS)
        }

    def version(self, name: str) -> str:
        try:
            return self._call(self.client.head_object, Key=self.prefix + name)["ETag"]
        except Absent:
            return ""

    def send(self, files: Mapping[str, Path], over: str | None = None) -> None:
        from boto3.s3.transfer import TransferConfig

        pieces = TransferConfig(IN_ONE_PIECE, max_concurrency=THREADS, multipart_chunksize=PIECE)

        def put(name: str, **condition: str) -> None:
            md5, key = hash_file(files[name], "md5"), self.prefix + name
            noted = {"Metadata": {"md5": md5}}
            if files[name].stat().st_size > IN_ONE_PIECE and not condition:
                upload = self.client.upload_file
                return self._call(upload, Key=key, Filename=str(files[name]), ExtraArgs=noted, Config=pieces)
            checked = b64encode(bytes.fromhex(md5)).decode()
            with files[name].open("rb") as body:
                self._call(
                    self.client.put_object, Key=key, Body=body, ContentMD5=checked, **noted, **condition
                )

        with ThreadPoolExecutor(THREADS) as pool:
            *others, last = files
            list(pool.map(put, others))
            try:
                put(last, **({} if over is None else {"IfMatch": over} if over else {"IfNoneMatch": "*"}))
            except Unsupported:
                put(last)

    def delete(self, names: Sequence[str], guard: str, over: str) -> str:
        def drop(name: str) -> None:
            self._call(self.client.delete_object, Key=self.prefix + name)

        if self.version(guard) != over:
            raise Overtaken(f"{self.url} changed during the push.")
        with ThreadPoolExecutor(THREADS) as pool:
            list(pool.map(drop, names[:-1]))
        drop(names[-1])
        return over

    def _call(self, function: Callable[..., T], **options: Any) -> T:
        from boto3.exceptions import Boto3Error
        from botocore.exceptions import BotoCoreError, ClientError

        try:
            return function(Bucket=self.bucket, **options)
        except (Boto3Error, BotoCoreError, ClientError) as error:
            # An upload in pieces has the service's answer in the error before its own.
            answer = getattr(error, "response", None) or getattr(error.__context__, "response", None) or {}
            status = answer.get("ResponseMetadata", {}).get("HTTPStatusCode")
            if status == 501:
                raise Unsupported(f"S3 failed at {self.url}: {first_line(error)}.") from None
            if status in (409, 412):
                raise Overtaken(f"{self.url} changed during the push.") from None
            if status == 404:
                raise Absent(f"S3 has no s3://{self.bucket}/{options.get('Key', '')}.") from None
            hint = "Run again to resume."
            if status in (401, 403) or answer.get("Error", {}).get("Code") in BAD_TOKENS:
                hint = "Check the credentials, and their access to the bucket."
            elif status == 400:
                hint = "The service refuses this request."
            cause = first_line(
                error if hasattr(error, "response") or not answer else error.__context__ or error
            )
            raise StoreError(f"S3 failed at {self.url}: {cause.rstrip('.')}. {hint}") from None
