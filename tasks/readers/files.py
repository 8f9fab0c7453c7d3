"""Reading a user's prompts: from a file, a Python object, or a dataset."""

import codecs
import io
import json
import os
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from ...system.errors import InputError, MidstreamError, first_line, require_choice
from .records import (
    MAX_RECORD,
    TEXT_COLUMNS,
    IsHeader,
    Records,
    from_frame,
    from_objects,
    parse_json,
    sample_keys,
)
from .sheets import NoTextColumn, read_delimited, read_workbook

SUFFIXES = (".txt", ".csv", ".tsv", ".json", ".jsonl", ".ndjson", ".parquet", ".xlsx")
BOMS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
UTF8_LETTER = re.compile(
    rb"[\xc2-\xc5\xd0\xd1][\x80-\xbf]|[\xe2-\xe9][\x80-\xbf]{2}|\xf0\x9f[\x80-\xbf]{2}|\xef\xbb\xbf"
)
STREAM_BATCH = 4096


def decode(data: bytes, notes: list[str]) -> str:
    """Text with `\\n` for line ends, from UTF-8, UTF-16 or Windows-1252."""
    encoding = next((name for bom, name in BOMS.items() if data.startswith(bom)), "utf-8")
    if encoding == "utf-8" and data[:200].count(0) > len(data[:200]) / 4:
        encoding = "utf-16-le" if data[1:200:2].count(0) > data[:200:2].count(0) else "utf-16-be"
    try:
        try:
            text = data.decode(encoding)
        except UnicodeDecodeError:
            if encoding != "utf-8" or UTF8_LETTER.search(data):  # damaged or mixed, and not Windows-1252
                raise
            text = data.decode("cp1252")
            notes.append("The file is not UTF-8, so it was read as Windows-1252.")
    except UnicodeDecodeError as error:
        line = data[: error.start].count(b"\n") + 1
        raise InputError(
            f"Line {line} is not valid {encoding.upper()}, though other lines are. Save the file as UTF-8."
        ) from None
    if "\0" in text:
        raise InputError(
            f"Line {text[: text.index(chr(0))].count(chr(10)) + 1} holds a NUL byte, so this is not a text file."
        )
    return text.lstrip("\ufeff").removesuffix("\x1a").replace("\r\n", "\n").replace("\r", "\n")


def _read_lines(text: str, parse: bool) -> Records:
    lines = [(number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
    objects, problems = [], {}
    for place, (_, line) in enumerate(lines):
        try:
            if len(line) > MAX_RECORD:
                raise ValueError(f"it is over the limit of {MAX_RECORD:,} characters")
            objects.append(parse_json(line) if parse else line)
        except ValueError as error:
            problems[place] = (
                f"it is not JSON ({error.msg})" if isinstance(error, json.JSONDecodeError) else str(error)
            )
            objects.append({})
    return from_objects(
        objects, unit="line", places=np.array([number for number, _ in lines]), problems=problems
    )


def _read_json(text: str, lines: bool) -> Records:
    """A list of records, an object that holds one, an object of columns, or a record on each line."""
    if lines and not re.match(r"\s*\[\s*($|\{.*,$|\".*,$)", text, re.MULTILINE):
        return _read_lines(text, parse=True)
    try:
        content = parse_json(text)
    except json.JSONDecodeError as error:
        if error.msg == "Extra data":
            return _read_lines(text, parse=True)
        raise InputError(f"Line {error.lineno} is not valid JSON: {error.msg}.") from None
    except ValueError as error:
        raise InputError(f"It cannot be read as JSON: {error}.") from None
    return _from_python(content)


def _from_polars(frame: pl.DataFrame) -> Records:
    records = Records(frame, "row")
    records.frame = from_frame(frame, records)
    return records


def _from_python(content: Any) -> Records:
    if isinstance(content, dict) and content and all(isinstance(each, dict) for each in content.values()):
        keys = list(next(iter(content.values())))
        if keys and all(
            list(each) == keys and str(keys[0]).isdecimal() for each in content.values()
        ):  # as pandas writes
            content = {name: list(column.values()) for name, column in content.items()}
    if isinstance(content, dict):
        lists = [value for key, value in content.items() if isinstance(value, list) and key != "messages"]
        if (
            len(lists) == len(content)
            and len({len(each) for each in lists}) == 1
            and not any(isinstance(v, dict) for each in lists for v in each)
        ):
            columns = ["prompt"] if list(content) == ["prompts"] else list(content)
            return from_objects([dict(zip(columns, row, strict=True)) for row in zip(*lists, strict=True)])
        content = (
            lists[0]
            if len(lists) == 1 and not set(TEXT_COLUMNS) & {str(key).lower() for key in content}
            else [content]
        )
    return from_objects(content if isinstance(content, list) else [content])


def read_file(path: Path, is_header: IsHeader, sheet: str | None, decimal: str | None) -> Records:
    suffix, notes = path.suffix.lower(), []
    if not path.is_file():
        raise InputError(
            f"There is no file {path}." + " For a dataset's folder, use --dataset." * path.is_dir()
        )
    require_choice("kind of file", suffix or ".txt", SUFFIXES)
    if sheet is not None and suffix != ".xlsx":
        raise InputError(
            "--split chooses a dataset's split or a workbook's sheet, and this file has neither."
        )
    try:
        if suffix == ".xlsx":
            return read_workbook(path, is_header, sheet, decimal)
        if suffix == ".parquet":
            return _from_polars(pl.read_parquet(io.BytesIO(path.read_bytes())))
        if not (text := decode(path.read_bytes(), notes)).strip():
            raise InputError("It is empty.")
        if suffix in (".csv", ".tsv"):
            records = read_delimited(text, is_header, "," if suffix == ".csv" else "\t")
        else:
            records = (
                _read_json(text, suffix != ".json") if "json" in suffix else _read_lines(text, parse=False)
            )
    except NoTextColumn as error:
        error.args = (f"Cannot read {path}. {error}",)
        raise
    except (InputError, pl.exceptions.PolarsError) as error:
        raise InputError(
            f"Cannot read {path}. {error if isinstance(error, InputError) else first_line(error)}"
        ) from None
    records.notes += notes
    return records


def read_prompts(
    prompts: Any, is_header: IsHeader, sheet: str | None, decimal: str | None, sample: int | None, seed: int
) -> Records:
    """From a file's path, a list, a polars or pandas frame, or a `datasets.Dataset`."""
    if isinstance(prompts, str | os.PathLike):
        return read_file(Path(prompts).expanduser(), is_header, sheet, decimal)
    library = type(prompts).__module__.partition(".")[0]
    if library == "datasets":
        return _stream(prompts, sample, seed)
    if isinstance(prompts, pl.DataFrame):
        return _from_polars(prompts)
    if library == "pandas" and prompts.ndim == 2:
        cells = {
            name: [None if gap else v for v, gap in zip(column.array, column.isna(), strict=True)]
            for name, column in prompts.items()
        }
        return from_objects(
            [dict(zip(cells, row, strict=True)) for row in zip(*cells.values(), strict=True)], unit="row"
        )
    if not hasattr(prompts, "__iter__") or isinstance(prompts, bytes | set):
        raise InputError(
            f"Prompts must be a file, a list, a frame or a dataset, not {type(prompts).__name__}."
        )
    return _from_python(prompts if isinstance(prompts, dict) else list(prompts))


def read_dataset(name: str, split: str | None, config: str | None, sample: int | None, seed: int) -> Records:
    import datasets

    try:
        if any(Path(name, marker).exists() for marker in ("state.json", "dataset_dict.json")):
            loaded: Any = datasets.load_from_disk(name)
        else:
            loaded = datasets.load_dataset(name, config, streaming=True)
        if isinstance(loaded, dict):
            if split is None and len(loaded) > 1:
                raise InputError(
                    f"The dataset has several splits. Choose one with --split: {', '.join(map(str, loaded))}."
                )
            require_choice("split", split or next(iter(loaded)), loaded)
            loaded = loaded[split or next(iter(loaded))]
        return _stream(loaded, sample, seed)
    except MidstreamError:
        raise
    except Exception as error:
        raise InputError(f"Cannot read the dataset {name}: {first_line(error)}") from error


def _stream(dataset: Any, sample: int | None, seed: int) -> Records:
    """Read in batches, holding no more than the sample. It is the sample that `sample_table` would take."""
    if isinstance(dataset, dict):
        raise InputError(f"Choose one split of the dataset: {', '.join(dataset)}.")
    draw, frames, records, count = sample_keys(seed), [], Records(pl.DataFrame(), "row"), 0
    for batch in dataset.with_format("arrow").iter(STREAM_BATCH):
        frame = from_frame(pl.DataFrame(batch), records)
        frames.append(
            frame.with_columns(
                pl.Series("\0id", count + np.arange(frame.height)), pl.Series("\0key", draw(frame.height))
            )
        )
        count += frame.height
        if sample is not None:
            frames = [pl.concat(frames, how="diagonal_relaxed").bottom_k(sample, by="\0key")]
    if not frames:
        raise InputError("The dataset is empty.")
    kept = pl.concat(frames, how="diagonal_relaxed").sort("\0id")
    ids = kept["\0id"].to_numpy()
    return replace(
        records,
        frame=kept.drop("\0id", "\0key"),
        places=ids + 1,
        ids=ids,
        notes=list(dict.fromkeys(records.notes)),
    )
