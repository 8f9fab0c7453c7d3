"""Finding a run's untrained twin."""

from ...schemas.sites import Site, parse_names
from ...store import Run, open_store
from ...system.errors import InputError


def untrained_run(run: Run, name: str | None, sites: list[Site], marks: str) -> Run | None:
    """The named run, or else one of the same model and examples with untrained weights. It gets the run's labels."""

    def same_examples(other: Run) -> bool:
        return other.manifest.complete and other.manifest.settings.examples == run.manifest.settings.examples

    def has_samples(other: Run) -> bool:
        return all(map(other.has, sites)) and stores(other, marks)

    if name is not None:
        if not same_examples(named := Run.open(run.store, name)):
            raise InputError(
                f"The run {name!r} has other examples than {run.name!r}, so it is no fair control."
            )
        if not has_samples(named):
            raise InputError(
                f"The run {name!r} lacks some of these sites, layers or marks, so it is no control."
            )
        return named.labelled_like(run)
    others = [
        each
        for each in open_store(run.store).all_runs()
        if each.manifest.model.random_init and each.name != run.name
    ]
    return next(
        (
            each.labelled_like(run)
            for each in others
            if has_samples(each)
            and same_examples(each)
            and each.manifest.model.config == run.manifest.model.config
        ),
        None,
    )


def stores(run: Run, marks: str) -> bool:
    kept = run.manifest.settings.at
    return all(mark in kept or ("all" in kept and mark != "mean") for mark in parse_names(marks))
