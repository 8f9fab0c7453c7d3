"""Targets that are vectors: another site, of the run or of another run; or a label that lists numbers."""

import re
from dataclasses import dataclass

import numpy as np
import polars as pl

from ...schemas.sites import (
    ALL_SITES,
    READABLE,
    Names,
    Site,
    is_every_token,
    make_site,
    require_site,
)
from ...store.labels.added import KEYS
from ...store.runs import KEY, Run
from ...system.errors import InputError
from ..common.aligning import common_samples, require_same_tokens
from ..common.outliers import first_token_note
from ..common.samples import codes, distinct_rows, row_keys
from ..common.sentences import named_site
from .features import site_features

SITE_NAME = re.compile(rf"({'|'.join(ALL_SITES)})_([0-9]{{1,6}})(?:_([0-9]{{1,6}}))?")
LISTS, PLACE = "_lists", "_place"


def holds_lists(label: pl.Series) -> bool:
    """Whether its first value looks like a list of numbers."""
    return label.dtype == pl.String and bool(label.drop_nulls().head(1).str.contains(r"^\[\s*-?[0-9]").any())


@dataclass(frozen=True)
class VectorTarget:
    run: Run
    name: str
    site: Site | None
    probed: Run | None = None
    """If `run` is another than the one that is probed, that one."""

    @classmethod
    def find(cls, run: Run, name: str, kind: str | None, of_run: str | None = None) -> "VectorTarget | None":
        """None for a plain label. A label comes before a site of the same name.

        A run keeps a list as JSON text, and texts are classes unless a linear probe is asked for.
        """
        if of_run not in (None, run.name):
            if not (site := _site_named(other := Run.open(run.store, str(of_run)), name)):
                raise InputError(
                    f"With --target-run, the target is a site, such as resid_post_8, not {name!r}."
                )
            return cls(other.sparing([site]), name, site, run)
        for table in KEYS:
            if name in run.columns(table):
                filled = (piece[name] for piece in run.pieces(table) if piece[name].count())
                lists = kind == "linear" and holds_lists(next(filled, pl.Series()))
                return cls(run, name, None) if lists else None
        return cls(run, name, site) if (site := _site_named(run, name)) else None

    def numbered(self, index: pl.DataFrame, at: Names | None, notes: list[str]) -> pl.DataFrame:
        """The index in which the target is a number that is equal for equal vectors, or NaN where there is none."""
        if self.site:
            theirs = index
            if self.probed:
                index, theirs = self._beside(self.probed, index, at, notes)
            keys = (
                codes(theirs.select(pl.struct(KEY).rank("dense")).to_series())
                if self.site.is_added
                else row_keys(self.run, theirs)
            )
            place = theirs.select(pl.struct("^(example_id|position|row_id|mark|mean_row)$")).to_series()
            return index.with_columns(pl.Series(self.name, keys), place.alias(PLACE))
        try:
            lists = index[self.name].str.json_decode(pl.List(pl.Float64))
        except pl.exceptions.ComputeError:
            raise InputError(
                f"A linear probe takes lists of numbers, and some of {self.name!r} are not."
            ) from None
        if len(lengths := lists.list.len().drop_nulls().unique().sort()) > 1 or 0 in lengths:
            raise InputError(
                f"A probe needs lists of one length, and those of {self.name!r} have {lengths[0]} to {lengths[-1]} "
                "numbers."
            )
        whole = lists.list.eval(pl.element().is_finite().fill_null(False)).list.all().fill_null(False)
        numbers = np.full(index.height, np.nan)
        numbers[whole.to_numpy()] = distinct_rows(each.to_numpy() for each in lists.filter(whole))[1]
        return index.with_columns(pl.Series(self.name, numbers), lists.alias(LISTS))

    def _beside(
        self, probed: Run, index: pl.DataFrame, at: Names | None, notes: list[str]
    ) -> list[pl.DataFrame]:
        runs, theirs = [probed, self.run], self.run.samples(at=at)
        if is_every_token(at):
            require_same_tokens(runs)
        # `where` may have left out some of an example's samples, so they are numbered among all.
        ours, theirs = common_samples(runs, [probed.samples(at=at), theirs], [])
        key = [name for name in (*KEY, "mark") if name in index.columns]
        kept = ours.with_row_index("_line").join(index, on=key, how="semi", nulls_equal=True)["_line"].sort()
        if kept.is_empty():
            raise InputError("The runs have none of these samples in common.")
        if len(kept) < index.height:
            notes.append(f"Left out {index.height - len(kept):,} samples that {self.run.name} lacks.")
        return [ours[kept], theirs[kept]]

    def read(self, index: pl.DataFrame, notes: list[str]) -> tuple[pl.DataFrame, np.ndarray]:
        """For an index from `numbered`: the index in which the target counts from 0, and the vector of each number."""
        _, first, numbers = np.unique(index[self.name].to_numpy(), return_index=True, return_inverse=True)
        if self.site:
            places = index[PLACE][first].struct.unnest()
            vectors = next(site_features(self.run, self.site, places, [np.arange(len(first))])).dense()
            squares = np.square(vectors - np.average(vectors, 0, np.bincount(numbers))).sum(1)[numbers]
            notes += first_token_note(index, squares, named_site(self.site.columns)) + self.run.cautions(
                [self.site]
            )
        else:
            vectors = index[LISTS][first].list.to_array(len(index[LISTS][0])).to_numpy()
        if (vectors == vectors[0]).all():
            raise InputError(
                f"The target {self.name!r} is the same vector in all the samples: nothing to probe."
            )
        return index.with_columns(pl.Series(self.name, numbers)), vectors

    def others(self, sites: list[Site]) -> list[Site]:
        """A sweep without the target itself, which would always be its best site."""
        if self.probed:
            return sites
        own = self.site and (self.site.array if self.site.name == "resid_pre" else self.site)
        kept = [site for site in sites if (site.array if site.name == "resid_pre" else site) != own]
        if not kept:
            raise InputError(
                f"{self.name} is the only site of the sweep. Choose others with --sites or --layers."
            )
        return kept


def _site_named(run: Run, name: str) -> Site | None:
    if name in run.additions.sites:
        return run.added_site(name).site
    if not (match := SITE_NAME.fullmatch(name)):
        return None
    require_site(match[1], READABLE)
    site = make_site(match[1], int(match[2]), None if match[3] is None else int(match[3]))
    run.terms(site)
    if site.head is not None:
        run.choose_heads(f"{site.layer}.{site.head}", [site.layer])
    return site
