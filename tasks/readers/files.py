"""Reading a user's table: from a file, a Python object, or a dataset."""

import io
import os
import re
from pathlib import Path
from typing import Any

import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq

from ...system.errors import InputError, first_line, require_choice
from .records import MAX_UNPACKED_BYTES, Reading, Records
from .sheets import NoTextColumn, read_delimited, read_workbook
from .streams import read_dataset, read_loaded, with_class_names
from .structures import from_polars, read_json, read_lines, read_object
from .treebanks import read_treebank

SHEETS = (".csv", ".tsv", ".xlsx")
SUFFIXES = (".txt", *SHEETS, ".json", ".jsonl", ".ndjson", ".parquet", ".conllu")
COMPRESSIONS = {".gz": "gzip", ".zst": "zstd", ".bz2": "bz2"}
ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")


def read_source(source: Any, reading: Reading, dataset: bool = False, config: str | None = None) -> Records:
    """From a file's path, a `dataset`'s name, a list, a frame, columns, or a `datasets.Dataset`."""
    is_file = isinstance(source, str | os.PathLike) and not dataset
    if (reading.columns or reading.quotes is not None) and not (is_file and _suffix(Path(source)) in SHEETS):
        raise InputError("--columns and --quotes are for a CSV, TSV or Excel file.")
    if is_file:
        records = _read_file(Path(source).expanduser(), reading)
    elif dataset:
        records = read_dataset(os.fspath(source), config, reading)
    elif type(source).__module__.startswith("datasets.") and hasattr(source, "with_format"):
        records = read_loaded(source, reading)
    else:
        records = read_object(source, reading)
    if reading.split not in (None, records.split):
        held = f"only the split {records.split!r}" if records.split else "just one table, with no name"
        raise InputError(
            f"--split asks for {reading.split!r}, and this source has {held}. Leave out --split."
        )
    return records


def uncompressed(path: Path) -> Path:
    return path.with_suffix("") if path.suffix.lower() in COMPRESSIONS else path


def decode(data: bytes, notes: list[str]) -> str:
    """Text with `\\n` for line ends. The library names no encoding for text with many control characters."""
    import chardet

    encoding = (
        chardet.detect(data, max_bytes=len(data) + 1, include_encodings=ENCODINGS)["encoding"] or "utf-8"
    )
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data[: error.start].count(b"\n") + 1
        raise InputError(f"Line {line} is not valid {encoding.upper()}. Save the file as UTF-8.") from None
    if "\0" in text:
        line = text[: text.index("\0")].count("\n") + 1
        raise InputError(f"Line {line} holds a NUL byte, so this is not a text file.")
    if "1252" in encoding and (words := re.findall(r"\w{0,12}[^\0-\x7f]+\w{0,12}", text)[:3]):
        notes.append(
            f"The file is not all UTF-8, so it was read as Windows-1252, which gives {', '.join(words)[:80]}. "
            "If that is wrong, save it as UTF-8."
        )
    return text.lstrip("\ufeff").removesuffix("\x1a").replace("\r\n", "\n").replace("\r", "\n")


def _suffix(path: Path) -> str:
    return uncompressed(path).suffix.lower() or ".txt"


def _read_file(path: Path, reading: Reading) -> Records:
    if not path.is_file():
        raise InputError(
            f"There is no file {path}." + " For a dataset's folder, use --dataset." * path.is_dir()
        )
    require_choice("kind of file", _suffix(path), SUFFIXES)
    try:
        return _parse(_unpack(path), _suffix(path), reading)
    except NoTextColumn as error:
        error.args = (f"Cannot read {path}. {error}",)
        raise
    except (InputError, pl.exceptions.PolarsError, pa.ArrowException, OSError) as error:
        raise InputError(
            f"Cannot read {path}. {error if isinstance(error, InputError) else first_line(error)}"
        ) from None


def _unpack(path: Path) -> bytes:
    if not (codec := COMPRESSIONS.get(path.suffix.lower())):
        return path.read_bytes()
    with path.open("rb") as file, pa.input_stream(file, compression=codec) as stream:
        data = stream.read(MAX_UNPACKED_BYTES + 1)
    if len(data) > MAX_UNPACKED_BYTES:
        raise InputError("It unpacks to more than 1 GB. Unpack it first.")
    return data


def _parse(data: bytes, suffix: str, reading: Reading) -> Records:
    if suffix == ".xlsx":
        return read_workbook(data, reading)
    if suffix == ".parquet":
        return from_polars(_read_parquet(data))
    notes: list[str] = []
    if not (text := decode(data, notes)).strip():
        raise InputError("It is empty.")
    if suffix in SHEETS:
        records = read_delimited(text, reading, "," if suffix == ".csv" else "\t")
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
