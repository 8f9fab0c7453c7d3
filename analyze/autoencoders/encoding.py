"""A site's features as an added site, and the autoencoder that is kept for editing them."""

import os
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path

import numpy as np
from scipy.sparse import csr_array, vstack

from ...schemas.manifest import AutoencoderSummary, SiteSummary
from ...schemas.sites import Names, parse_names, parse_numbers
from ...store.added_sites import BLOCK_BYTES, AddedSite, Piece, save_site, sparse_piece
from ...store.disk.results import writing_results
from ...store.runs import Run
from ...system.atomic import digest_file, digest_json, remove, scratch_path, sync
from ...system.errors import InputError, listed, require_choice
from ...system.terminal import progress
from ..common.outliers import outsized, usual_length
from .autoencoder import Autoencoder
from .placing import Placed

AUTOENCODERS = "autoencoders"
PIECE_VALUES, MOST_ROWS = 2**22, 2**16


def add_features(placed: Placed, name: str, source: str, notes: list[str]) -> None:
    run, autoencoder, count = placed.run, placed.autoencoder, placed.run.manifest.layout.n_rows
    about = AutoencoderSummary(
        source=source,
        weights=_keep(run, autoencoder),
        reads=placed.reads,
        writes=placed.writes,
        explained=placed.explained,
        active=autoencoder.encode(placed.inputs).nnz / len(placed.inputs),
        tested=len(placed.inputs),
        scale=float(autoencoder.scales(placed.inputs).mean()),
        outsized=placed.first_are_outsized,
        notes=notes,
    )
    starts = list(range(0, count, int(np.clip(PIECE_VALUES // max(about.active, 1), 1, MOST_ROWS))))
    site = SiteSummary(
        name=name,
        layer=placed.writes.layer,
        width=autoencoder.count,
        at="all",
        count=count,
        starts=starts,
        autoencoder=about,
    )
    save_site(
        run, site, digest_json([about.weights, about.reads, about.writes]), _pieces(placed, [*starts, count])
    )


def _pieces(placed: Placed, bounds: list[int]) -> Iterator[Piece]:
    run, step = placed.run, max(BLOCK_BYTES // (4 * placed.autoencoder.width), 1)
    usual = usual_length(np.linalg.norm(placed.inputs, axis=1))
    with progress(f"Encoding {run.name}", bounds[-1]) as advance:
        for start, stop in zip(bounds, bounds[1:], strict=False):
            rows = np.arange(start, stop)
            rows = rows[run.unruined("activations", rows, True)] if run.spared.sites else rows
            blocks, large = [csr_array((0, placed.autoencoder.count), dtype=np.float32)], [rows[:0]]
            for part, lines in run.parts("activations", rows):
                for some in np.split(rows[lines], range(step, len(lines), step)):
                    inputs = run.read_part(placed.reads, "activations", part, some)
                    blocks.append(placed.autoencoder.encode(inputs))
                    large.append(some[outsized(inputs, usual)])
                    advance(len(some))
            yield sparse_piece(rows, csr_array(vstack(blocks, "csr")), np.concatenate(large))


def _keep(run: Run, autoencoder: Autoencoder) -> str:
    """Beside the results, where `push` does not look: the weights may not be the user's to publish."""
    with writing_results(run.store.results):
        (folder := run.store.results.path(AUTOENCODERS)).mkdir(exist_ok=True)
        scratch = scratch_path(folder / "new")
        try:
            autoencoder.save(scratch)
            sync(scratch)
            os.replace(scratch, folder / f"{(checksum := digest_file(scratch))}.safetensors")
        finally:
            remove(scratch)
    return checksum


def made_by(added: AddedSite) -> AutoencoderSummary:
    if not added.about.autoencoder:
        raise InputError(
            f"{added.name} is an array that was added to the run. It has no features, and the model lacks it."
        )
    return added.about.autoencoder


def autoencoder_of(run: Run, added: AddedSite) -> Autoencoder:
    about = made_by(added)
    for root in (run.store.results, run.store.root):
        if found := _load(root.path(f"{AUTOENCODERS}/{about.weights}.safetensors"), about.weights):
            return found
    raise InputError(
        f"This store lacks the weights of {added.name}, which are never published. Give {about.source} to `features` "
        f"again, with --sae and --name {added.name}."
    )


def _load(path: Path, checksum: str) -> Autoencoder | None:
    return _checked(path, checksum, path.stat().st_mtime_ns) if path.is_file() else None


@lru_cache(1)
def _checked(path: Path, checksum: str, changed: int) -> Autoencoder | None:
    return Autoencoder.load(path) if digest_file(path) == checksum else None


def feature_site(run: Run, named: Names | None) -> AddedSite:
    """The one that is named, or else the run's only one."""
    own = [name for name, each in run.additions.sites.items() if each.record.summary["site"]["autoencoder"]]
    if not own:
        raise InputError(
            f"The run {run.name!r} has no features. Add some: midstream features STORE --sae FOLDER"
        )
    if len(names := parse_names(named) or own) > 1:
        raise InputError(f"Name one site of features, among {listed(own)}.")
    require_choice("site of features", names[0], own)
    return run.added_site(names[0])


def chosen_features(added: AddedSite, features: object) -> list[int]:
    numbers = parse_numbers(features, "features")  # type: ignore[arg-type]
    if numbers[-1] >= added.width:
        raise InputError(f"There is no feature {numbers[-1]}. {added.name} has 0-{added.width - 1}.")
    return numbers
