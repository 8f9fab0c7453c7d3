"""Saved results that another analysis starts from, such as a probe that it applies."""

from ...schemas.manifest import ModelId
from ...store.catalog import Catalog, of_runs
from ...store.disk.results import Saved
from ...store.runs import Run
from ...system.errors import InputError, require_choice
from ...system.inputs import Inputs, note, remark


def find_saved(store: Catalog, kind: str, what: str, name: str) -> Saved:
    """A result that the user names. It is given even if it has been withdrawn."""
    runs = store.all_run_files()
    for each in of_runs(store.saved(name), runs) if name else ():
        if (each.record.id, each.record.kind) == (name, kind):
            return each
    require_choice(what, name, [each.record.id for each in store.analyses(runs) if each.record.kind == kind])
    return find_saved(store, kind, what, name)


def take_up(run: Run, saved: Saved) -> None:
    """Note that the work at hand reads a result, and so all that it read. One that is withdrawn is taken as it is."""
    record, store = saved.record, run.store
    if saved.folder.root not in (store.root.root, store.results.root):
        return
    currency = store.currency_of([record.id], [run])
    if reason := currency.why_stale(saved):
        note(
            Inputs(
                results={record.id: saved.digest},
                notes=[f"{record.id} is used as it was made, though {reason} since."],
            )
        )
    else:
        note(saved.as_read(currency.read_by(saved)))


def model_of(run: Run, saved: Saved) -> ModelId | None:
    """That of a result's run. An earlier result does not record it, and then the run's store may have it."""
    record = saved.record
    if record.model or record.run not in run.store.runs:
        return record.model
    own = run.store.run_files(record.run)
    return own.manifest.model_id if own.id == record.run_id else None


def require_same_model(name: str, theirs: ModelId | None, ours: ModelId, meant: bool) -> None:
    """Two models have no directions in common, unless one was made from the other."""
    if theirs and theirs.is_same(ours):
        return
    whose = "a run that is no longer here"
    if theirs:
        kind = (
            "an untrained " if theirs.random_init else "other weights of " if theirs.name == ours.name else ""
        )
        whose = f"another model, {kind}{theirs.name}"
    if not meant:
        raise InputError(
            f"{name} is from {whose}, so it may mean nothing in {ours.name}. If that is meant, as for a fine-tuned "
            "copy of the same base model, give --other-model."
        )
    remark(f"{name} is from {whose}. Its scores there need not hold in {ours.name}.")


def use(run: Run, saved: Saved, other_model: bool) -> None:
    """For a result whose vectors are applied to the run."""
    require_same_model(saved.record.id, model_of(run, saved), run.manifest.model_id, other_model)
    take_up(run, saved)
