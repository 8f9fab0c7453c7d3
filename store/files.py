"""Durable files and checksums, for the folders that reach the disk through `store`."""

from ..catalog.files import digest, digest_json, read_sealed, remove, replacing, write_bytes, write_sealed

__all__ = ["digest", "digest_json", "read_sealed", "remove", "replacing", "write_bytes", "write_sealed"]
