"""The options of `probe`, and which of them go together."""

from dataclasses import field, replace
from typing import Annotated, Any, Self

from ...schemas import options as o
from ...schemas.options import Flag, Options
from ...schemas.sites import Names, Site, parse_names
from ...store.runs import Run
from ...system.errors import InputError, require_at_least, require_choice
from ..common.pooling import ATTENTION, POOLS
from .inputs import is_sparse


class ProbeOptions(Options):
    target: Annotated[str, Flag("The label to read; or a site, such as resid_post_8.", "LABEL")] = field(
        kw_only=False
    )
    at: o.At = "last"
    where: o.Where = None
    sites: o.Sites = None
    layers: o.Layers = None
    heads: o.Heads = None
    kind: Annotated[
        str | None, Flag("linear, logistic, means, taylor or reverse. Default: by the target.")
    ] = None
    degree: Annotated[int | None, Flag("The highest power. Default: 5 for taylor, 2 for reverse.")] = None
    given: Annotated[
        Names | None, Flag("Score only what these labels do not explain.", "LABELS", listed=True)
    ] = None
    by: o.By = None
    group: Annotated[str | None, Flag("Keep each value of this label within one fold.", "LABEL")] = None
    cv: Annotated[str, Flag("grouped, or random for an 80/20 split.")] = "grouped"
    test_where: Annotated[str | None, Flag("Hold out the samples for which this holds.", "SQL")] = None
    subspace: o.Subspace = None
    sample: o.Narrowing = None
    seed: o.Seed = 0
    other_model: o.OtherModel = False
    pool: Annotated[
        Names | None,
        Flag(
            "One sample for each text: mean, max, attention or last of its tokens, or several.",
            "POOLS",
            listed=True,
        ),
    ] = None
    best_k: Annotated[int | None, Flag("Read only the best K features or dimensions of a site.", "K")] = None
    fpr: Annotated[float | None, Flag("Set a threshold for this false-positive rate, such as 0.01.")] = None
    positive: Annotated[Any, Flag("The class to flag. Default: true, 1 or yes.", "CLASS")] = None
    target_run: Annotated[str | None, Flag("The --target is a site of this other run.", "NAME")] = None
    out: Annotated[o.Location | None, Flag("Write the best probe as .safetensors.", "FILE", saved=False)] = (
        None
    )

    @property
    def pools(self) -> list[str]:
        return parse_names(self.pool)

    def settled(self) -> Self:
        return replace(self, at="all") if self.pools and parse_names(self.at) == ["last"] else self

    def check(self) -> None:
        require_choice("cv", self.cv, ("grouped", "random"))
        require_at_least(1, best_k=self.best_k)
        for pool in self.pools:
            require_choice("pool", pool, POOLS)
        if self.test_where is not None and self.cv == "random":
            raise InputError("--test-where and --cv random each choose the test samples. Give one.")
        if self.fpr is not None and not 0 < self.fpr <= 0.5:
            raise InputError(
                f"--fpr is a share above 0 and up to 0.5, such as 0.01 for 1%, not {self.fpr:g}."
            )
        if self.pools and self.by == "pool":
            raise InputError(
                "A pooled result has its own column pool, so --by needs a label of another name."
            )
        if self.best_k and ATTENTION in self.pools:
            raise InputError("Attention pooling reads all of a site, so --best-k goes with the other pools.")

    def require_fitting(self, kind: str, run: Run, sites: list[Site]) -> None:
        learning = "--best-k" if self.best_k else "--pool attention" if ATTENTION in self.pools else None
        if learning and (kind != "logistic" or self.given or self.subspace):
            raise InputError(f"{learning} is for a logistic probe of classes, with no --given or --subspace.")
        if self.fpr and (kind == "reverse" or self.given):
            raise InputError("--fpr is for a probe that predicts a class, with no --given.")
        if ATTENTION in self.pools and (sparse := [site for site in sites if is_sparse(run, site)]):
            raise InputError(
                f"The features of {sparse[0]} can be pooled by max or mean, and not by attention."
            )
        if self.pools and any(site.name == "pattern" for site in sites):
            raise InputError("A pattern has another length at each token, so it cannot be pooled.")
