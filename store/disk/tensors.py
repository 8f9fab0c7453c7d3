"""Writing .safetensors with no copy in memory."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from safetensors import SafetensorError


@contextmanager
def as_a_plain_write(path: Path) -> Iterator[None]:
    """Around `save_file`, which makes a file that only its owner can read, and has its own error for a full disk."""
    path.touch()
    mode = path.stat().st_mode
    try:
        yield
    except SafetensorError as error:
        number = re.search(r"os error (\d+)", str(error))
        raise OSError(number and int(number[1]), str(error)) from error
    path.chmod(mode)
