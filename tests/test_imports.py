import ast
import subprocess
import sys
import tomllib
from graphlib import TopologicalSorter
from importlib import import_module
from importlib.util import resolve_name
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
BELOW_INTERVENE = {"system", "schemas", "catalog", "store", "tasks", "extract", "analyze"}
MAY_IMPORT = {
    "system": set(),
    "schemas": {"system"},
    "catalog": {"system", "schemas"},
    "store": {"system", "schemas", "catalog", "tasks"},
    "tasks": {"system", "schemas"},
    "extract": {"system", "schemas", "tasks", "store"},
    "analyze": {"system", "schemas", "store"},
    "intervene": BELOW_INTERVENE,
    "studies": BELOW_INTERVENE | {"intervene"},
    "cli": BELOW_INTERVENE | {"intervene", "studies"},
}
FILES = [path.relative_to(ROOT) for folder in MAY_IMPORT for path in (ROOT / folder).rglob("*.py")]


def module_name(path):
    return ".".join(["midstream", *path.with_suffix("").parts]).removesuffix(".__init__")


MODULES = set(map(module_name, FILES))


def imports(path):
    """Our modules and the libraries that a file imports, in functions and for types too."""
    ours, libraries = set(), set()
    package = ".".join(["midstream", *path.parent.parts])
    for node in ast.walk(ast.parse((ROOT / path).read_text())):
        if isinstance(node, ast.Import):
            libraries |= {alias.name.split(".")[0] for alias in node.names}
        elif isinstance(node, ast.ImportFrom) and not node.level:
            libraries.add(node.module.split(".")[0])
        elif isinstance(node, ast.ImportFrom):
            source = resolve_name("." * node.level + (node.module or ""), package)
            for alias in node.names:
                ours.add(f"{source}.{alias.name}" if f"{source}.{alias.name}" in MODULES else source)
    return ours, libraries


@pytest.mark.parametrize("folder", MAY_IMPORT)
def test_a_folder_imports_only_those_below_it(folder):
    for path in (path for path in FILES if path.parts[0] == folder):
        ours, libraries = imports(path)
        assert {name.split(".")[1] for name in ours} <= MAY_IMPORT[folder] | {folder}, path
        assert "midstream" not in libraries and (folder == "extract" or "transformers" not in libraries), path


def test_no_method_imports_another():
    shared = {"common", "counterfactuals"}
    methods = [path for path in FILES if path.parts[0] == "intervene" and len(path.parts) > 2]
    assert len({path.parts[1] for path in methods} - shared) == 9
    for path in methods:
        folders = {name.split(".")[2] for name in imports(path)[0] if name.startswith("midstream.intervene.")}
        assert folders <= ({"common"} if path.parts[1] == "common" else shared | {path.parts[1]}), path


def test_no_modules_import_each_other_in_a_circle():
    graph = {module_name(path): imports(path)[0] for path in FILES}
    assert len(list(TopologicalSorter(graph).static_order())) == len(MODULES)


def test_every_package_is_installed():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    assert set(listed) == {module_name(path.parent / "__init__.py") for path in FILES}


@pytest.mark.parametrize("folder", MAY_IMPORT)
def test_no_module_hides_a_public_name(folder):
    """With lazy exports, the second access to such a name would return the module."""
    names = import_module(f"midstream.{folder}").__all__
    assert not MODULES & {f"midstream.{folder}.{name}" for name in names}


def test_model_code_needs_no_storage_library():
    names = ("engine.loaded_model", "engine.variants", "model.row_check", "toys.grid")
    modules = ", ".join(f"midstream.extract.{name}" for name in names)
    blocked = "sys.modules.update(dict.fromkeys(['zarr', 'duckdb', 'polars', 'numcodecs', 'google_crc32c']))"
    assert subprocess.run([sys.executable, "-c", f"import sys; {blocked}; import {modules}"]).returncode == 0
