"""Reading a user's table: from a file, a Python object, or a dataset."""

import os
from pathlib import Path
from typing import Any

from ...system.errors import InputError
from .files import read_file, require_no_layout
from .folders import read_dataset
from .records import Reading, Records
from .streams import read_loaded
from .structures import read_object


def read_source(source: Any, reading: Reading, dataset: bool = False, config: str | None = None) -> Records:
    """From a file's path, a `dataset`'s name, a list, a frame, columns, or a `datasets.Dataset`."""
    if dataset:
        records = read_dataset(os.fspath(source), config, reading)
    elif isinstance(source, str | os.PathLike):
        records = read_file(Path(source).expanduser(), reading)
    else:
        require_no_layout(reading)
        loaded = type(source).__module__.startswith("datasets.") and hasattr(source, "with_format")
        records = read_loaded(source, reading) if loaded else read_object(source, reading)
    if reading.split not in (None, records.split):
        held = f"only the split {records.split!r}" if records.split else "just one table, with no name"
        raise InputError(
            f"--split asks for {reading.split!r}, and this source has {held}. Leave out --split."
        )
    return records
