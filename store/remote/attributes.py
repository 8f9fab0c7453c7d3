"""A Hub repo's `.gitattributes`, to which the Hub adds a line for each large file that no pattern matches."""

import re

ATTRIBUTES = ".gitattributes"
LFS = b" filter=lfs diff=lfs merge=lfs -text"
PATTERNS = (b"runs/**/c.*", b"*.parquet", b"*.safetensors")
ONE_SHARD = re.compile(rb"runs/[\w./+-]+/c(\.\d+)+" + LFS)


def with_patterns(earlier: bytes) -> bytes:
    """Patterns take the place of the lines for single shards. They go on top, so that the user's lines prevail."""
    kept = [line for line in earlier.splitlines(keepends=True) if not ONE_SHARD.fullmatch(line.rstrip())]
    present = {line.rstrip() for line in kept}
    return b"".join([each + LFS + b"\n" for each in PATTERNS if each + LFS not in present] + kept)
