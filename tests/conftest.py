import gc
import math
import os
import shutil
import subprocess
import sys

import pytest
from hypothesis import settings

os.environ["HF_UPDATE_DOWNLOAD_COUNTS"] = "0"  # or `datasets` reports each load
os.environ["OMP_WAIT_POLICY"] = "PASSIVE"  # tests run side by side, and idle threads would spin
os.environ["NUMBA_DISABLE_JIT"] = "1"  # compiling UMAP takes far longer than running it here
gc.set_threshold(50_000)  # or a twentieth of the time goes to collecting
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    """Files with slow tests go first, so that the processes end together."""
    slow = {item.path for item in items if item.get_closest_marker("slow")}
    items.sort(key=lambda item: item.path not in slow)


@pytest.fixture(autouse=True)
def no_copy_of_the_catalog(request, monkeypatch):
    """Rebuilding catalog.duckdb after each result is a sixth of these tests' time, and none of them reads it."""
    quiet = request.path.parent.name in ("analyze", "intervene", "extract", "studies", "devices")
    if (quiet and request.path.stem != "test_results") or request.path.stem in (
        "test_calibration",
        "test_labels",
        "test_currency",
        "test_changes",
        "test_rounding",
    ):
        monkeypatch.setattr("midstream.store.catalog.write_database", lambda path, *_: path.write_bytes(b""))


@pytest.fixture(autouse=True, scope="session")
def no_waiting_for_the_disk():
    """No test cuts the power. Commands that run in processes of their own still sync."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "fsync", lambda descriptor: None)
        yield


@pytest.fixture(autouse=True)
def no_lines_of_progress(monkeypatch):
    """What a command prints would otherwise depend on how fast the machine is."""
    monkeypatch.setattr("midstream.system.terminal.LOG_EVERY_SECONDS", math.inf)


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


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        found = os.environ.get("CHROMIUM") or shutil.which("chromium") or shutil.which("google-chrome")
        if not found and not os.path.exists(playwright.chromium.executable_path):
            subprocess.run([sys.executable, "-m", "playwright", "install", "chromium"], check=True)
        yield playwright.chromium.launch(executable_path=found)


@pytest.fixture
def visit(browser):
    """Opens a page, waits for its charts, and at the end requires that nothing went wrong or left the machine."""
    page, problems = browser.new_page(), []
    page.on("console", lambda message: message.type == "error" and problems.append(message.text))
    page.on("pageerror", lambda error: problems.append(str(error)))
    page.on("dialog", lambda dialog: (problems.append("a script ran"), dialog.dismiss()))
    page.on(
        "request", lambda request: request.url.startswith(("file:", "data:")) or problems.append(request.url)
    )

    def open_page(path, ready="body[data-drawn]", width=1280):
        page.set_viewport_size({"width": width, "height": 800})
        page.goto(path.as_uri())
        page.wait_for_selector(ready, timeout=120_000)
        assert (
            page.locator("[data-chart]").count()
            == page.locator("[data-chart]:has(svg.marks .role-mark > *)").count()
        )
        return page

    yield open_page
    page.close()
    assert not problems
