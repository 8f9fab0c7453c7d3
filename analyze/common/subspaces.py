"""The subspaces that `align` saved, as other analyses take them."""

import numpy as np
import polars as pl

from ...schemas.sites import Names, Numbers, Site, format_numbers, parse_names, parse_numbers, sweep
from ...store.disk.results import Saved
from ...store.runs import Run
from ...system.errors import InputError, listed, require_choice
from .fitted_on import FITTED_ON
from .result import Result
from .sources import find_saved, use

Bases = dict[str, np.ndarray]
"""For each mark, (width, rank) with orthonormal columns."""


def marks_of(samples: pl.DataFrame) -> pl.Series:
    return samples["mark"] if "mark" in samples.columns else pl.repeat("all", samples.height, eager=True)


def project(values: np.ndarray, samples: pl.DataFrame, bases: Bases) -> np.ndarray:
    """Each sample's part within the subspace of its mark."""
    parts = np.zeros_like(values)
    for mark, basis in bases.items():
        own = (marks_of(samples) == mark).to_numpy()
        parts[own] = values[own] @ basis @ basis.T
    return parts


def basis_name(site: Site, rank: int, mark: str) -> str:
    return f"{site}/{rank}/{mark}"


class Subspaces:
    """Those of one result and one rank."""

    def __init__(self, saved: Saved, rank: int | str | None) -> None:
        self.record, self.params, self.arrays = saved.record, saved.record.params, saved.arrays()
        ranks = parse_numbers(self.params["rank"], "rank")
        if rank is None and len(ranks) > 1:
            name = saved.record.id
            raise InputError(
                f"{name} has the ranks {format_numbers(ranks)}. Choose one, as in {name}:{ranks[0]}."
            )
        require_choice("rank", str(rank or ranks[0]), map(str, ranks))
        self.rank = int(rank or ranks[0])
        self.name = f"{saved.record.id}:{self.rank}"

    @classmethod
    def find(cls, run: Run, wanted: Result | str | None, other_model: bool) -> "Subspaces | None":
        """`wanted` is a result of `align`, its `analysis_id`, or `ID:RANK`."""
        if wanted is None:
            return None
        name, _, rank = (wanted.id if isinstance(wanted, Result) else str(wanted)).partition(":")
        if isinstance(wanted, Result) and wanted.kind == "align":
            saved = wanted.saved[0]
        else:
            saved = find_saved(run.store, "align", "result of align", name)
        found = cls(saved, rank or None)
        if (
            width := next(len(each) for name, each in found.arrays.items() if name != FITTED_ON)
        ) != run.width:
            raise InputError(f"The subspace has width {width}, and the model has width {run.width}.")
        use(run, saved, other_model)
        return found

    def defaults(self, sites: Names | None, layers: Numbers | None) -> tuple[Names, Numbers]:
        """The sites and layers given, or else its own."""
        return sites or self.params["sites"], self.params["layers"] if layers is None else layers

    def basis(self, site: Site, at: Names | None) -> np.ndarray:
        """(width, rank). One that was learned at a single mark serves at any."""
        sites = sweep(self.params["sites"], parse_numbers(self.params["layers"], "layer"))
        require_choice("site of this subspace", str(site), map(str, sites))
        prefix = basis_name(site, self.rank, "")
        marks = [name.removeprefix(prefix) for name in self.arrays if name.startswith(prefix)]
        mark = marks[0] if len(marks) == 1 else ",".join(parse_names(at))
        if mark not in marks:
            raise InputError(f"There is a subspace for each of {listed(marks)}. Choose one of those marks.")
        return self.arrays[prefix + mark]
