"""Reading a user's file, whole or in blocks."""

import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import islice
from pathlib import Path
from typing import IO

import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq

from ...system.errors import InputError, first_line, require_choice
from ...system.inputs import note_file
from .records import MAX_UNPACKED_BYTES, Reading, Records
from .sheets import Lines, NoTextColumn, read_delimited, read_workbook
from .streams import STREAM_BATCH, with_class_names
from .structures import from_polars, read_json, read_lines
from .texts import decode, detect, not_valid, plain
from .treebanks import read_treebank

DELIMITERS = {".csv": ",", ".tsv": "\t"}
SHEETS = (*DELIMITERS, ".xlsx")
JSON = (".json", ".jsonl", ".ndjson")
SUFFIXES = (".txt", *SHEETS, *JSON, ".parquet", ".conllu")
COMPRESSIONS = {".gz": "gzip", ".zst": "zstd", ".bz2": "bz2"}
WHOLE_BYTES = 2**24
"""A stream reads a smaller file whole, and tells the encoding of a larger one from so much."""


def uncompressed(path: Path) -> Path:
    return path.with_suffix("") if path.suffix.lower() in COMPRESSIONS else path


def suffix_of(path: Path) -> str:
    return uncompressed(path).suffix.lower() or ".txt"


def require_no_layout(reading: Reading, suffix: str | None = None) -> None:
    """Refuse the options that this kind of file, or a source that is none, has no use for."""
    if (reading.columns or reading.quotes is not None) and suffix not in SHEETS:
        raise InputError("--columns and --quotes are for a CSV, TSV or Excel file.")
    if reading.encoding and suffix in (None, ".xlsx", ".parquet"):
        raise InputError("--encoding is for a file of text.")


def read_file(path: Path, reading: Reading) -> Records:
    with _reading(path, reading):
        with _open(path) as file:
            data = file.read() if uncompressed(path) == path else file.read(MAX_UNPACKED_BYTES + 1)
        if len(data) > MAX_UNPACKED_BYTES and uncompressed(path) != path:
            raise InputError("It unpacks to more than 1 GB. Unpack it first, or stream it with --dataset.")
        return _parse(data, suffix_of(path), reading)


def stream_file(path: Path, reading: Reading) -> Iterator[Records]:
    """What `read_file` gives, in blocks if the file is large and has a record for each line or row."""
    suffix, notes = suffix_of(path), []
    with _reading(path, reading):
        with _open(path) as file:
            start = file.read(WHOLE_BYTES + 1)
        if len(start) > WHOLE_BYTES and suffix in (".txt", *DELIMITERS, *JSON):
            encoding = reading.encoding or detect(start[: start.rfind(b"\n") + 1], notes)
            lines = partial(_lines, path, encoding)
            if blocks := _blocks(lines, suffix, reading):
                for block in blocks:
                    block.shortened = suffix in DELIMITERS and start.count(b"\r") >= start.count(b"\n")
                    block.notes += notes
                    yield block
                return
    yield read_file(path, reading)


def _blocks(lines: Lines, suffix: str, reading: Reading) -> Iterator[Records] | None:
    if suffix in DELIMITERS:
        return read_delimited(lines, reading, DELIMITERS[suffix], STREAM_BATCH)
    if suffix in JSON and not re.match(r"\s*\{.*\}\s*\n\s*\{", "".join(islice(lines(), 10))):
        return None
    numbered = enumerate(lines(), 1)
    batches = iter(lambda: list(islice(numbered, STREAM_BATCH)), [])
    return (read_lines("".join(line for _, line in each), suffix in JSON, each[0][0]) for each in batches)


def _lines(path: Path, encoding: str) -> Iterator[str]:
    with _open(path) as file:
        for number, line in enumerate(io.TextIOWrapper(file, encoding, "surrogateescape"), 1):
            if not line.isascii() and re.search("[\udc80-\udcff]", line):
                raise not_valid(number, encoding)
            yield plain(line, number)


@contextmanager
def _open(path: Path) -> Iterator[IO[bytes]]:
    with path.open("rb") as file:
        codec = COMPRESSIONS.get(path.suffix.lower())
        yield pa.input_stream(file, compression=codec) if codec else file


@contextmanager
def _reading(path: Path, reading: Reading) -> Iterator[None]:
    """Any error names the file."""
    if not path.is_file():
        raise InputError(
            f"There is no file {path}." + " For a dataset's folder, use --dataset." * path.is_dir()
        )
    note_file(path)
    require_choice("kind of file", suffix_of(path), SUFFIXES)
    require_no_layout(reading, suffix_of(path))
    try:
        yield
    except NoTextColumn as error:
        error.args = (f"Cannot read {path}. {error}",)
        raise
    except (InputError, pl.exceptions.PolarsError, pa.ArrowException, OSError, UnicodeError) as error:
        raise InputError(
            f"Cannot read {path}. {error if isinstance(error, InputError) else first_line(error)}"
        ) from None


def _parse(data: bytes, suffix: str, reading: Reading) -> Records:
    if suffix == ".xlsx":
        return read_workbook(data, reading)
    if suffix == ".parquet":
        return from_polars(_read_parquet(data))
    notes: list[str] = []
    if not (text := decode(data, reading.encoding or detect(data, notes))).strip():
        raise InputError("It is empty.")
    if suffix in DELIMITERS:
        (records,) = read_delimited(partial(io.StringIO, text), reading, DELIMITERS[suffix])
        records.shortened = data.count(b"\r") >= data.count(b"\n")
    elif suffix == ".conllu":
        records = read_treebank(text)
    elif suffix == ".txt":
        records = read_lines(text, parse=False)
    else:
        records = read_json(text, suffix != ".json", reading)
    records.notes += notes
    return records


def _read_parquet(data: bytes) -> pl.DataFrame:
    """A file that `datasets` wrote has the names of its classes beside the table."""
    frame, schema = pl.read_parquet(data), pq.read_schema(io.BytesIO(data))
    if b"ClassLabel" not in (schema.metadata or {}).get(b"huggingface", b""):
        return frame
    from datasets import Features

    return with_class_names(frame, Features.from_arrow_schema(schema))
