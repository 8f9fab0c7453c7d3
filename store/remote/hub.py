"""A dataset repo on the Hugging Face Hub."""

import os
import time
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any, TypeVar

from ...system.atomic import remove, replacing, scratch_path
from ...system.errors import StoreError, first_line
from ...system.terminal import say
from .base import Absent, Overtaken, Remote, hash_file

T = TypeVar("T")
WAITS = (1, 2, 4, 8, 16, 32)


class HubRemote(Remote):
    def __init__(self, repo: str, revision: str | None) -> None:
        from huggingface_hub import HfApi

        self.repo, self.revision, self.api = repo, revision, HfApi()
        self.url = f"hf://datasets/{repo}@{revision}" if revision else f"hf://datasets/{repo}"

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

    def read(self, name: str, start: int, size: int) -> bytes:
        from huggingface_hub import get_session, hf_hub_url
        from huggingface_hub.utils import build_hf_headers, hf_raise_for_status

        def get(*args: Any, **kwargs: Any) -> bytes:
            url = hf_hub_url(*args, endpoint=self.api.endpoint, **kwargs)
            headers = build_hf_headers() | {"Range": f"bytes={start}-{start + size - 1}"}
            response = get_session().get(url, headers=headers, follow_redirects=True, timeout=60)
            hf_raise_for_status(response)
            return response.content if response.status_code == 206 else response.content[start : start + size]

        return self._call(get, filename=name, revision=self.commit)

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
                hash_file(path, "sha256") == entry.lfs.sha256
                if entry.lfs
                else hash_file(path, "sha1", b"blob %d\0" % entry.size) == entry.blob_id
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
