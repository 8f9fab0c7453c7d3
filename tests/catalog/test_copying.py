import shutil

import duckdb
import pytest

from midstream.analyze import probe
from midstream.store import open_store
from midstream.store.contents import Contents

QUICK = {"sites": "resid_post", "layers": 0}


def copied(store):
    with duckdb.connect(store / "catalog.duckdb", read_only=True) as client:
        tables = {name: client.sql(f"from {name}").pl() for (name,) in client.sql("show tables").fetchall()}
    return {
        name: sorted(repr(sorted(line.items())) for line in table.to_dicts())
        for name, table in tables.items()
    }


@pytest.fixture
def read(monkeypatch):
    """The files that are copied."""
    found, real = [], Contents.pieces

    def pieces(*args):
        own = real(*args)
        found.extend(each for each in own if hasattr(each, "parent"))
        return own

    monkeypatch.setattr(Contents, "pieces", pieces)
    return found


def test_a_result_adds_only_its_own_lines_and_the_file_is_as_if_rebuilt(store, read):
    run = open_store(store).run()
    first = probe(run, target="a", **QUICK)
    assert any(path.name == "tokens.parquet" for path in read)  # a copy of the file is not known as ours
    read.clear()
    second = probe(run, target="b", **QUICK)
    assert {path.parent.name for path in read} == {second.id}

    changes = [
        lambda: None,
        lambda: probe(run, target="form", by="a % 2", **QUICK),
        lambda: run.add_labels(sql="a + b as total"),
        lambda: (shutil.rmtree(first.saved[0].folder.path()), run.store.refresh_catalog()),
        lambda: (shutil.rmtree(store / "analyses"), run.store.refresh_catalog()),
    ]
    for change in changes:
        change()
        updated = copied(store)
        (store / "catalog.duckdb").unlink()
        run.store.refresh_catalog()
        assert updated == copied(store) and len(updated["examples"]) == 300
