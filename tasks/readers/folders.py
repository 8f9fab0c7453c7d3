"""`--dataset`. The library `datasets` says which files make a split, and local text is then read as any file is."""

import glob
from collections.abc import Iterator, Sequence
from dataclasses import replace
from importlib.util import find_spec
from itertools import chain
from pathlib import Path
from typing import Any

from ...system.errors import InputError, MidstreamError, first_line
from .files import SUFFIXES, require_no_layout, stream_file, suffix_of
from .records import Reading, Records
from .streams import choose_split, gather, read_loaded


def read_dataset(name: str, config: str | None, reading: Reading) -> Records:
    import datasets

    # By its bare name, a folder such as `text` or `csv` would be taken for one of the library's readers.
    path = Path(name).expanduser().resolve()
    whole = str(path) if path.exists() else name
    if not path.exists() and name.isidentifier() and find_spec(f"datasets.packaged_modules.{name}"):
        raise InputError(f"There is no folder {name}. Give --dataset a folder, a file, or a name on the Hub.")
    if path.is_file() and config is not None:
        raise InputError("--config is for a dataset's folder or name, and this is one file.")
    try:
        if path.is_file():
            return _read_files([path], reading) if _is_ours(path) else _read_parquet(path, reading)
        if any((path / marker).exists() for marker in ("state.json", "dataset_dict.json")):
            require_no_layout(reading)
            return read_loaded(datasets.load_from_disk(whole), reading)
        if path.is_dir() and glob.escape(whole) != whole:
            raise InputError(
                f"The library datasets takes the [, * or ? in {whole} for a pattern. Rename the folder, or name one "
                "of its files."
            )
        if path.is_dir() and (splits := _own_splits(whole, config)):
            split = choose_split(splits, reading.split)
            return replace(_read_files(splits[split], replace(reading, split=None)), split=reading.split)
        require_no_layout(reading)
        return read_loaded(datasets.load_dataset(whole, config, streaming=True), reading)
    except MidstreamError:
        raise
    except Exception as error:
        hint = ". You can also name one of its files." * path.is_dir()
        raise InputError(f"Cannot read the dataset {name}: {first_line(error)}{hint}") from error


def _is_ours(path: Path) -> bool:
    """Parquet has its own types, so `datasets` gives the same of it, and streams it."""
    return path.suffix.lower() != ".parquet"


def _read_parquet(path: Path, reading: Reading) -> Records:
    import datasets

    require_no_layout(reading)
    loaded = datasets.load_dataset("parquet", data_files=glob.escape(str(path)), streaming=True)
    return replace(read_loaded(loaded, replace(reading, split=None)), split=None)


def _own_splits(folder: str, config: str | None) -> dict[str, list[Path]]:
    """Empty unless they are files that we read, with no card that gives their types or how to parse them."""
    import datasets

    builder: Any = datasets.load_dataset_builder(folder, config)
    splits = {str(name): list(map(Path, files)) for name, files in builder.config.data_files.items()}
    card = Path(folder, "README.md")
    configs = datasets.load.DatasetCard.load(card).data.get("configs") or [] if card.is_file() else []
    if not configs:
        _require_one_kind(Path(folder), {suffix_of(each) for each in chain(*splits.values())})
    told = any(each.keys() - {"config_name", "data_files", "data_dir", "default"} for each in configs)
    ours = all(_is_ours(each) and suffix_of(each) in SUFFIXES for each in chain(*splits.values()))
    return splits if ours and not told and not builder.info.features else {}


def _require_one_kind(folder: Path, read: set[str]) -> None:
    """`datasets` reads the commonest kind of file and skips the others. Text and JSON often only describe the data."""
    for path in folder.rglob("*"):
        hidden = any(part.startswith((".", "__")) for part in path.relative_to(folder).parts)
        if not hidden and suffix_of(path) in {*SUFFIXES} - read - {".txt", ".json"} and path.is_file():
            raise InputError(
                f"{folder} has {' and '.join(sorted(read))} files, and also {path.name}, which would be skipped. Name "
                "one file, or keep each kind in a folder of its own."
            )


def _read_files(paths: Sequence[Path], reading: Reading) -> Records:
    def blocks() -> Iterator[Records]:
        for path in paths:
            for block in stream_file(path, reading):
                if len(paths) > 1:  # a line's number would not say in which file
                    where = {
                        line: f"{text} ({block.place(line)} of {path.name})"
                        for line, text in block.problems.items()
                    }
                    block = replace(block, unit="row", places=None, problems=where)
                yield block

    first, second = next(rest := blocks()), next(rest, None)
    return gather(chain([first, second], rest), reading) if second else first
