"""A dataset repo on the Hugging Face Hub."""

import os
import tempfile
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path
from typing import Any, TypeVar

from ...system.atomic import remove, replacing, scratch_path
from ...system.errors import InputError, StoreError
from ...system.terminal import format_seconds, say
from .attributes import ATTRIBUTES, with_patterns
from .base import Absent, Remote, hash_file
from .refusals import Refusal

T = TypeVar("T")
WAITS = (1, 2, 4, 8, 16, 32)
PATIENCE = 3 * 3600
"""The most seconds that one request waits for rate limits."""
_waiting = threading.Lock()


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

    def begin(self, card: str) -> None:
        from huggingface_hub import get_session
        from huggingface_hub.errors import BadRequestError
        from huggingface_hub.utils import build_hf_headers, hf_raise_for_status

        def validate(repo: str, repo_type: str) -> Refusal | None:
            url, body = f"{self.api.endpoint}/api/validate-yaml", {"content": card, "repoType": repo_type}
            try:
                hf_raise_for_status(
                    get_session().post(url, json=body, headers=build_hf_headers(), timeout=60)
                )
            except BadRequestError as error:
                return Refusal.of(error)
            return None

        if refusal := self._call(validate):
            raise InputError(
                f"The Hub refuses the card ({refusal.reason}), so nothing was pushed. Check --license, and "
                "the YAML of the repo's README.md."
            )
        with tempfile.TemporaryDirectory() as folder:
            path, earlier = Path(folder, ATTRIBUTES), b""
            with suppress(Absent):
                self.download(ATTRIBUTES, path)
                earlier = path.read_bytes()
            if (attributes := with_patterns(earlier)) != earlier:
                path.write_bytes(attributes)
                self._commit({ATTRIBUTES: path}, (), self.commit)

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
            lambda *args, **kwargs: list(self.api.list_repo_tree(*args, recursive=True, **kwargs)),
            revision=self.commit,
        )
        return {entry.path: partial(same, entry) for entry in entries if hasattr(entry, "size")}

    def version(self, name: str) -> str:
        return self.commit or ""

    def send(self, files: Mapping[str, Path], over: str | None = None) -> None:
        self._commit(files, (), over)

    def delete(self, names: Sequence[str], guard: str, over: str) -> str:
        return self._commit({}, names, over)

    def _commit(self, files: Mapping[str, Path], deletions: Sequence[str], over: str | None) -> str:
        from huggingface_hub import CommitOperationAdd, CommitOperationDelete

        def commit(*args: Any, **kwargs: Any) -> str:  # an operation cannot be used twice
            operations = [
                *(CommitOperationAdd(name, path) for name, path in files.items()),
                *map(CommitOperationDelete, deletions),
            ]
            message = "Publish a midstream store" if files else "Remove replaced files"
            return self.api.create_commit(*args, operations=operations, commit_message=message, **kwargs).oid

        return self._call(commit, parent_commit=over or None)

    def _call(self, function: Callable[..., T], **options: Any) -> T:
        """Call the Hub about this repo, waiting out what may pass and explaining what will not."""
        import httpx2
        from huggingface_hub import errors

        waits, patience = iter(WAITS), PATIENCE
        while not self.abandoned:
            try:
                return function(self.repo, repo_type="dataset", **options)
            except errors.OfflineModeIsEnabled:
                raise StoreError(f"Cannot reach {self.url} while HF_HUB_OFFLINE is set.") from None
            except (httpx2.HTTPError, OSError, RuntimeError, ValueError) as error:
                if (refusal := Refusal.of(error)).is_local:
                    raise
            if refusal.status == 429 and refusal.wait <= patience:
                patience -= refusal.wait
                self._wait_out(refusal)
            elif refusal.may_pass and (wait := next(waits, None)):
                time.sleep(wait)
            else:
                raise refusal.explain(self.url, options.get("filename"))
        raise StoreError("The transfer was stopped.")

    def _wait_out(self, refusal: Refusal) -> None:
        """One thread says so and counts the seconds, and the others wait for it."""
        if not _waiting.acquire(blocking=False):
            with _waiting:
                return
        try:
            say(f"Waiting {format_seconds(refusal.wait)} for the Hub's rate limit ({refusal}).")
            for _ in range(refusal.wait):
                if not self.abandoned:
                    time.sleep(1)
        finally:
            _waiting.release()
