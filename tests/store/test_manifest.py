"""A manifest with a right checksum and any content at all, as a stranger's store could have."""

import json
import shutil
from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from midstream.schemas import MidstreamError
from midstream.store import info, open_store, verify
from midstream.system.atomic import write_sealed

ODD = [
    None,
    True,
    -1,
    0,
    1,
    7,
    10**9,
    10**30,
    0.5,
    float("nan"),
    "",
    "x",
    "\ud800",
    "../..",
    [],
    [0],
    [999],
    ["x"],
    {},
]
JSON = st.recursive(
    st.sampled_from(ODD) | st.integers() | st.floats() | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=3),
    max_leaves=4,
)


def paths(value, prefix=()):
    for key, inner in (
        value.items() if isinstance(value, dict) and prefix[-1:] not in (("config",), ("files",)) else ()
    ):
        yield (*prefix, key)
        yield from paths(inner, (*prefix, key))


@pytest.fixture(scope="module")
def use(pristine, tmp_path_factory):
    """Uses the store with one field of its manifest changed."""
    store = shutil.copytree(pristine, tmp_path_factory.mktemp("fuzzed") / "s")
    (file,) = store.glob("runs/*/*/manifest.json")
    text, right = file.read_text(), open_store(store).run().activations("mlp_out", 1).values

    def activations():
        run = open_store(store).run()
        assert np.array_equal(run.activations("mlp_out", 1).values, right)
        run.readout(right[:2])

    def use(path, value, commands=()):
        place = manifest = json.loads(text)
        del manifest["checksum"]
        for key in path[:-1]:
            place = place[key]
        place[path[-1]] = value
        write_sealed(file, manifest)
        accepted = []
        for command in (lambda _: activations(), *commands):
            with suppress(MidstreamError):
                command(store)
                accepted.append(command)
        return len(accepted)

    use.paths = [path for path in paths(json.loads(text)) if path != ("checksum",)]
    return use


@pytest.mark.parametrize(
    ("path", "value", "accepted"),
    [
        (("device",), "abacus", 3),
        (("task", "notes"), ["x"], 3),
        (("newer",), {"x": 1}, 3),
        (("layout", "n_rows"), 7, 0),
        (("arrays",), {}, 0),
        (("format",), 99, 0),
    ],
)
def test_a_harmless_change_is_read_and_a_harmful_one_is_not(use, path, value, accepted):
    assert use(path, value, (info, verify)) == accepted


@settings(max_examples=150)
@given(data=st.data(), value=st.sampled_from(ODD) | JSON)
def test_any_field_gives_the_right_values_or_a_clear_error(use, data, value):
    use(data.draw(st.sampled_from(use.paths)), value, (info, verify))


def test_no_size_in_a_manifest_moves_a_row_or_exhausts_memory(use):
    for path in (path for path in use.paths if path[0] == "layout" or path[-1] in ("width", "n_layers")):
        for size in (0, 1, 7, 256, 500, 511, 1024, 10**9, 10**30):
            use(path, size)
    assert use(("layout", "part_rows"), 512) == 1  # as it was


@given(st.binary(max_size=40) | st.sampled_from([b"[" * 10**5, b'{"checksum": 1}', b"1" * 10**5]))
def test_any_bytes_give_a_clear_error(pristine, tmp_path_factory, data):
    store = tmp_path_factory.mktemp("bytes")
    shutil.copy(pristine / "zarr.json", store)
    (folder := store / "runs/a/1-0123456789ab").mkdir(parents=True)
    (folder / "manifest.json").write_bytes(data)
    with pytest.raises(MidstreamError, match="manifest.json is truncated or altered"):
        open_store(store).run()
