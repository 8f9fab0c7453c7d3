"""What macOS and Windows do differently, as far as Linux can imitate it."""

import csv
import fcntl
import io
import json
import os
import sys
from types import SimpleNamespace

import psutil
import pytest

from midstream.extract import extract
from midstream.store import export, open_store, verify
from midstream.system import atomic, staging


@pytest.mark.parametrize("format", ["csv", "json"])
def test_redirected_output_is_utf_8_with_its_own_line_ends(format, cli, pristine, monkeypatch):
    text, written = "é 日本\nb", io.BytesIO()
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(written, "cp1252", newline="\r\n"))
    cli("sql", pristine, f"select '{text}' as text", "--format", format)
    sys.stdout.flush()
    read = json.load if format == "json" else csv.DictReader
    assert list(read(io.StringIO(written.getvalue().decode(), newline=""))) == [{"text": text}]


def test_the_finders_files_change_nothing(llama, tmp_path):
    def litter():
        for path in [tmp_path, *tmp_path.rglob("[!.]*")]:
            if path.is_dir():
                (path / ".DS_Store").write_bytes(b"\0\xff")
            if path != tmp_path:
                path.with_name(f"._{path.name}").write_bytes(b"\0\xff")

    litter()
    store = extract(llama, out=tmp_path, sample=5)
    store.run().add_labels(sql="a as x")
    before = verify(store), store.sql("from examples")
    litter()
    store = extract(llama, out=tmp_path, sample=5)
    assert verify(store).equals(before[0]) and store.sql("from examples").equals(before[1])


def test_a_model_on_another_drive_is_recorded(llama, tmp_path, monkeypatch):
    def across_drives(path, start):
        raise ValueError("path is on mount 'C:', start on mount 'D:'")

    monkeypatch.setattr(
        "midstream.extract.pipeline.execution.os",
        SimpleNamespace(path=SimpleNamespace(relpath=across_drives)),
    )
    run = extract(llama, out=tmp_path, sample=5).run()
    assert run.folder.sealed("local.json")["model"] == [str(llama)]


@pytest.mark.parametrize("name", ["a.parquet", "a.safetensors", "dataset"])
def test_an_export_maps_no_file_that_it_removes(name, pristine, tmp_path, monkeypatch):
    mapped = []
    monkeypatch.setattr(
        staging, "remove", lambda _: mapped.extend(each.path for each in psutil.Process().memory_maps())
    )
    export(open_store(pristine).run(), out=tmp_path / name, layers=0)
    assert mapped and [path for path in mapped if path.startswith(str(tmp_path))] == []


def test_windows_syncs_in_binary_mode(tmp_path, monkeypatch):
    flags, real = [], os.open
    monkeypatch.setattr(atomic, "sys", SimpleNamespace(platform="win32"))
    monkeypatch.setattr(os, "O_BINARY", os.O_NOCTTY, raising=False)
    monkeypatch.setattr(os, "open", lambda path, flag: flags.append(flag) or real(path, flag))
    atomic.write_bytes(tmp_path / "a", b"\x1a")
    assert flags == [os.O_RDWR | os.O_BINARY]


def test_macos_empties_the_drives_cache_before_and_after_a_file_takes_its_name(tmp_path, monkeypatch):
    named = []
    monkeypatch.setattr(atomic, "sys", SimpleNamespace(platform="darwin"))
    monkeypatch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", lambda *_: named.append((tmp_path / "a").exists()))
    atomic.write_bytes(tmp_path / "a", b"")
    assert named == [False, True]
