import os
import shutil
import sys

import pytest
from hypothesis import settings

os.environ["HF_UPDATE_DOWNLOAD_COUNTS"] = "0"  # or `datasets` reports each load
os.environ["OMP_WAIT_POLICY"] = "PASSIVE"  # tests run side by side, and idle threads would spin
os.environ["NUMBA_DISABLE_JIT"] = "1"  # compiling UMAP takes far longer than running it here
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")
QUIET = ("test_calibration", "test_probes", "test_controls", "test_lens", "test_circuits", "test_labels")


def pytest_collection_modifyitems(items):
    """Files with slow tests go first, so that the processes end together."""
    slow = {item.path for item in items if item.get_closest_marker("slow")}
    items.sort(key=lambda item: item.path not in slow)


@pytest.fixture(autouse=True)
def no_copy_of_the_catalog(request, monkeypatch):
    """Rebuilding catalog.duckdb after each result is a sixth of these tests' time, and none of them reads it."""
    if request.path.parent.name in ("intervene", "extract", "studies") or request.path.stem in QUIET:
        monkeypatch.setattr("midstream.store.catalog.write_database", lambda _, path: path.write_bytes(b""))


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    """The folder of a tiny Llama."""
    from support import models

    return models.save(tmp_path_factory.mktemp("models") / "llama")


@pytest.fixture(scope="session")
def pristine(llama, tmp_path_factory):
    from midstream.extract import extract

    out = tmp_path_factory.mktemp("stores") / "store.zarr"
    extract(llama, out=out, sample=300, part_rows=512)
    return out


@pytest.fixture
def store(pristine, tmp_path):
    """The path of a store of the test's own: the tiny Llama on 300 arithmetic prompts."""
    return shutil.copytree(pristine, tmp_path / "store.zarr")


@pytest.fixture
def cli(capsys, monkeypatch):
    """Runs `midstream …`, checks its exit status, and returns what it printed."""
    from midstream.cli import main

    def run(*args, status=0):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["midstream", *map(str, args)])
        with pytest.raises(SystemExit) as ended:
            main()
        printed = capsys.readouterr()
        assert ended.value.code == status, printed.err
        return printed

    return run
