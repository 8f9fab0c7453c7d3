"""Sites that are added to a run: a user's own array, or an autoencoder's features. Each is saved like a label."""

import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np
from safetensors.numpy import load
from scipy.sparse import csr_array, issparse, vstack

from ..schemas.manifest import Analysis, SiteSummary
from ..schemas.sites import ALL_SITES, Site
from ..system.atomic import digest, digest_json
from ..system.errors import DamageError, InputError, first_line
from ..system.inputs import Inputs
from .disk.folder import Folder
from .disk.results import Saved, analysis_id, piece_name, save_analysis
from .labels.added import KIND, SITE
from .labels.saving import VERSION
from .labels.tables import LabelledRun

if TYPE_CHECKING:
    import polars as pl

BLOCK_BYTES = 2**25
POSITION_BITS = 24
NAME = re.compile(rf"(?!({'|'.join(ALL_SITES)})(_[0-9]+)*\Z)[a-z][a-z0-9_]{{0,63}}")
Piece = Mapping[str, np.ndarray]


def require_site_name(name: Any) -> None:
    if not isinstance(name, str) or not NAME.fullmatch(name):
        raise InputError(
            f"A site cannot be called {name!r}. Use small letters, digits and _, starting with a letter, and not a "
            "name of the model's own sites, such as resid_post or z_8."
        )


def sample_keys(example_ids: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """One number for each sample, in the order of an index. A mean has the position -1."""
    return (example_ids.astype(np.int64) << POSITION_BITS) + positions + 1


def _keys_of(index: "pl.DataFrame") -> np.ndarray:
    return sample_keys(index["example_id"].to_numpy(), index["position"].fill_null(-1).to_numpy())


class AddedSite:
    """Its values lie in pieces, in the order of their keys.

    An array is dense, and its keys are samples. Features are sparse, and their keys are rows.
    """

    def __init__(self, saved: Saved) -> None:
        self.saved, self.about = saved, SiteSummary(**saved.record.summary["site"])
        self.name, self.width = self.about.name, self.about.width
        self.site, self.is_sparse = Site(self.name, self.about.layer), bool(self.about.autoencoder)

    def keys(self, index: "pl.DataFrame") -> np.ndarray:
        return index["row_id"].fill_null(-1).to_numpy() if self.is_sparse else _keys_of(index)

    def piece(self, number: int) -> tuple[np.ndarray, Any]:
        """Its keys, and their values."""
        found = self._arrays(number)
        if not self.is_sparse:
            return found["keys"], found["values"]
        parts = found["values"], found["features"], found["ends"]
        try:
            (values := csr_array(parts, (len(found["keys"]), self.width))).check_format()
        except ValueError:
            raise self.saved.folder.damage(piece_name(number)) from None
        return found["keys"], values

    def _arrays(self, number: int) -> Piece:
        return _load(self.saved.folder, name := piece_name(number), self.saved.record.files.get(name, ""))

    def outsized(self, rows: np.ndarray) -> np.ndarray:
        """For features: which of these rows gave the autoencoder a far larger input than is usual."""
        found = np.zeros(len(rows), bool)
        for number, lines in self._by_piece(rows):
            found[lines] = np.isin(rows[lines], self._arrays(number)["outsized"])
        return found

    def stream(self, keys: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """A block at a time: some places in `keys`, and their values."""
        step = max(BLOCK_BYTES // (4 * self.width), 1)
        for lines, values in self._found(keys):
            for start in range(0, len(lines), step):
                some = values[start : start + step]
                yield lines[start : start + step], some.toarray() if self.is_sparse else some

    def dense(self, keys: np.ndarray) -> np.ndarray:
        out = np.empty((len(keys), self.width), np.float32)
        for lines, values in self.stream(keys):
            out[lines] = values
        return out

    def sparse(self, keys: np.ndarray) -> csr_array:
        lines, values = zip(*self._found(keys), strict=True)
        return csr_array(vstack(values, "csr"))[np.argsort(np.concatenate(lines))]

    def _by_piece(self, keys: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
        return places_by_value(np.maximum(np.searchsorted(self.about.starts, keys, "right") - 1, 0))

    def _found(self, keys: np.ndarray) -> Iterator[tuple[np.ndarray, Any]]:
        for number, lines in self._by_piece(keys):
            own, values = self.piece(number)
            places = np.searchsorted(own, keys[lines])
            if (places == len(own)).any() or (own[places] != keys[lines]).any():
                raise self._lacking()
            yield lines, values[places]

    def _lacking(self) -> InputError:
        if self.is_sparse:
            return InputError(
                f"{self.name} has the features of single tokens, and none for some of these samples. For a text as a "
                "whole, use --pool in place of --at mean."
            )
        return InputError(
            f"The site {self.name} has no values for some of these samples. It was added for {self.about.count:,} "
            f"samples at {self.about.at}: choose those with --at and --where."
        )


def places_by_value(numbers: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """Each distinct number in order, with its places."""
    order = np.argsort(numbers, kind="stable")
    for lines in np.split(order, np.flatnonzero(np.diff(numbers[order])) + 1) if len(order) else []:
        yield int(numbers[lines[0]]), lines


@lru_cache(2)
def _load(folder: Folder, name: str, checksum: str) -> Piece:
    return load(folder.read(name, checksum))


def sparse_piece(rows: np.ndarray, values: csr_array, outsized: np.ndarray) -> Piece:
    features = values.indices.astype(np.uint16 if values.indices.max(initial=0) < 2**16 else np.int32)
    return {
        "keys": rows,
        "ends": values.indptr,
        "features": features,
        "values": values.data,
        "outsized": outsized,
    }


def add_array(run: LabelledRun, name: str, given: Any, index: "pl.DataFrame", at: str, layer: int) -> None:
    """`given` has a line for each of `index`."""
    require_site_name(name)
    values = _checked(given, index.height, at)
    keys, first, places = np.unique(_keys_of(index), return_index=True, return_inverse=True)
    if len(keys) < len(values):
        if not np.array_equal(values[first][places], values):
            raise InputError(f"Some of the marks {at} are on one token, and the values differ there.")
        values = values[first]
    step = max(BLOCK_BYTES // values[0].nbytes, 1)
    about = SiteSummary(
        name=name, layer=layer, width=values.shape[1], at=at, count=len(keys), starts=keys[::step].tolist()
    )
    pieces = (
        {"keys": keys[start : start + step], "values": values[start : start + step]}
        for start in range(0, len(keys), step)
    )
    save_site(run, about, digest_json([layer, digest(keys.data), digest(values.data)]), pieces)


def _checked(given: Any, count: int, at: str) -> np.ndarray:
    if count == 0:
        raise InputError(f"No sample is left at {at}, so there is nothing to give values to.")
    try:
        plain: Any = given.detach().cpu().float() if hasattr(given, "detach") else given
        if (values := np.asarray(plain.toarray() if issparse(plain) else plain)).dtype.kind not in "biuf":
            raise TypeError(f"they are of type {values.dtype}")
    except (ValueError, TypeError) as error:
        raise InputError(f"A site's values must be an array of real numbers: {first_line(error)}") from None
    values = values[:, None] if values.ndim == 1 else values
    if values.ndim != 2 or len(values) != count or not values.size:
        raise InputError(
            f"The values have shape {np.shape(plain)}, and there are {count:,} samples at {at}. Give a row for each, "
            "in the order of `run.samples` with the same arguments."
        )
    with np.errstate(over="ignore"):
        values = np.ascontiguousarray(values, np.float32)
    if not (finite := np.isfinite(values).all(1)).all():
        raise InputError(
            f"{(~finite).sum():,} rows have NaN, infinity or a number too large for float32, first row "
            f"{finite.argmin():,}. Leave those samples out with --where."
        )
    return values


def is_saved(run: LabelledRun, name: str, content: str) -> bool:
    """Whether the run has this site, with this digest, and whole."""
    added = run.store.added_to(run, skip_damaged=True)
    if SITE + name in added.current and added.digests[SITE + name] == content:
        with suppress(DamageError):
            added.current[SITE + name].check()
            return True
    return False


def save_site(run: LabelledRun, about: SiteSummary, content: str, pieces: Iterable[Piece]) -> None:
    """In place of any of its name. `content` is a digest of all that decides the pieces."""
    if is_saved(run, about.name, content):
        return
    held, added = SITE + about.name, run.store.added_to(run, skip_damaged=True)
    replaces = [each.record.id for each in added.records if held in each.record.summary["holds"]]
    summary = {
        "holds": {held: content},
        "tables": {held: "sites"},
        "in_place_of_own": [],
        "replaces": replaces,
    }
    summary["number"] = 1 + max((each.record.summary["number"] for each in added.records), default=0)
    record = Analysis(
        id=analysis_id(KIND, VERSION, run.name, run.id, [summary["holds"], replaces]),
        kind=KIND,
        version=VERSION,
        run=run.name,
        run_id=run.id,
        params={},
        summary=summary | {"site": about.model_dump()},
        labels={},
    )
    if added.digests.get(held) == content and held in added.current:  # it is damaged, and this repairs it
        record = added.current[held].record
    save_analysis(run.store.results, record, {}, {}, Inputs({run.name: run.id}), pieces=pieces)
    run.forget_labels()
    run.store.refresh_catalog()
