import ast
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
BELOW_INTERVENE = {"schemas", "catalog", "store", "tasks", "extract", "analyze"}
MAY_IMPORT = {
    "schemas": set(),
    "catalog": {"schemas"},
    "store": {"catalog", "schemas"},
    "tasks": {"schemas"},
    "extract": {"tasks", "store", "schemas"},
    "analyze": {"store", "schemas"},
    "intervene": BELOW_INTERVENE,
    "studies": BELOW_INTERVENE | {"intervene"},
    "cli": BELOW_INTERVENE | {"intervene", "studies"},
}


def imports(folder):
    """The other folders and the libraries that a folder imports."""
    ours, libraries = set(), set()
    for path in (ROOT / folder).glob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                libraries |= {alias.name.split(".")[0] for alias in node.names}
            elif isinstance(node, ast.ImportFrom) and node.level != 1:
                names = [node.module] if node.module else [alias.name for alias in node.names]
                (ours if node.level else libraries).update(name.split(".")[0] for name in names)
    return ours, libraries


@pytest.mark.parametrize("folder", MAY_IMPORT)
def test_a_folder_imports_only_those_below_it(folder):
    ours, libraries = imports(folder)
    assert ours <= MAY_IMPORT[folder] and "midstream" not in libraries
    assert folder == "extract" or "transformers" not in libraries


def test_model_code_needs_no_storage_library():
    modules = ", ".join(
        f"midstream.extract.{name}" for name in ("capture", "checks", "scoring", "sources", "training")
    )
    blocked = "sys.modules.update(dict.fromkeys(['zarr', 'duckdb', 'polars', 'numcodecs', 'google_crc32c']))"
    assert subprocess.run([sys.executable, "-c", f"import sys; {blocked}; import {modules}"]).returncode == 0
