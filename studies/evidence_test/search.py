"""Choosing the mark, site and strength of each edit, on the half of the groups that does not score it."""

from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import numpy as np
import polars as pl

from ...intervene.alignment.learning import interchange
from ...intervene.common.sample_edits import SampleEdit
from ...intervene.counterfactuals.pairing import Pairing, TooFewCases
from ...intervene.counterfactuals.scoring import DONORS, Counterfactuals, share_of
from ...intervene.counterfactuals.value_edits import ValueEdits
from ...schemas.sites import Site, parse_names
from .inquiry import PATCH, VALUE_EDIT

if TYPE_CHECKING:
    from ...extract.engine.editor import Editor

CASES, FEW_CASES = 30, 8
STRENGTHS = (1.0, 2.0, 4.0)
MAX_PLACES, FEW_LAYERS = 48, 9
FORMED = 0.25
"""A site holds the answer if taking it whole from a donor gives the donor's answer this often."""
STREAM_AFTER = {"attn_out": "resid_mid", "mlp_out": "resid_post"}
SCHEMA: dict[str, Any] = {
    **dict.fromkeys(("at", "site"), pl.String),
    "layer": pl.Int64,
    "method": pl.String,
    **dict.fromkeys(("strength", "merit", "donors_answer"), pl.Float64),
    "formed": pl.Boolean,
    "n": pl.Int64,
}


class Search:
    """The two edits, at any of the marks of `index`. There is no value edit without `values`."""

    def __init__(
        self, pairing: Pairing, index: pl.DataFrame, values: ValueEdits | None, pairs: Counterfactuals
    ) -> None:
        self.run, self.scoring, self.index, self.values, self.pairs = (
            pairing.run,
            pairing.scoring,
            index,
            values,
            pairs,
        )
        self.few_answers = self.scoring.chance(pairs) >= 1 / 3
        # With few answers, an edit that goes too far gives the same one as an edit that is right.
        self.strengths = STRENGTHS[:1] if self.few_answers else STRENGTHS
        self.telling = None
        if self.scoring.can_move_answers:
            with suppress(TooFewCases):
                self.telling = pairing.telling(CASES)

    def samples(self, at: str) -> pl.DataFrame:
        index = self.index if at == "all" else self.index.filter(pl.col("mark").is_in(parse_names(at)))
        return index.unique(["example_id", "position"], keep="first", maintain_order=True)

    def value_edit(self, at: str, site: Site, pairs: Counterfactuals) -> SampleEdit:
        assert self.values
        samples, donors = pairs.samples(self.samples(at))
        return SampleEdit(site, samples, self.values.moves(site, samples, donors))

    def table(self, editor: "Editor", marks: Sequence[str], sites: Sequence[Site]) -> pl.DataFrame:
        """`evidence_sites`. Among many places, a few cases and layers first choose the mark."""
        if len(marks) == 1 or len(marks) * len(sites) <= MAX_PLACES:
            return pl.concat(self._try(editor, at, sites, CASES, self.strengths) for at in marks)
        layers = sorted({site.layer for site in sites})
        few = {part[len(part) // 2] for part in np.array_split(layers, min(FEW_LAYERS, len(layers)))}
        some = [site for site in sites if site.layer in few]
        coarse = pl.concat(self._try(editor, at, some, FEW_CASES, self.strengths[:2][-1:]) for at in marks)
        at = (best(coarse, VALUE_EDIT) or best(coarse, PATCH) or {"at": marks[-1]})["at"]
        return pl.concat(
            [coarse.filter(pl.col("at") != at), self._try(editor, at, sites, CASES, self.strengths)]
        )

    def _try(
        self, editor: "Editor", at: str, sites: Sequence[Site], count: int, strengths: Sequence[float]
    ) -> pl.DataFrame:
        pairs, index, lines, trials = self.pairs.first(count), self.samples(at), [], []
        for site, share in zip(sites, self._donors_answers(editor, index, sites, count), strict=True):
            edits: list[tuple[str, float | None, SampleEdit]] = [
                (PATCH, None, interchange(self.run, site, index, pairs))
            ]
            if self.values:
                unit = self.value_edit(at, site, pairs)
                edits += [(VALUE_EDIT, each, unit.adding(each * unit.values)) for each in strengths]
            formed = self.scoring.can_move_answers and (share is None or share >= FORMED)
            place = {
                "at": at,
                "site": site.name,
                "layer": site.layer,
                "donors_answer": share,
                "formed": formed,
            }
            lines += [
                place | {"method": method, "strength": strength, "n": len(pairs)}
                for method, strength, _ in edits
            ]
            trials += [trial for _, _, trial in edits]
        return pl.DataFrame(lines, SCHEMA).with_columns(
            merit=pl.Series(self.scoring.merits(editor, pairs, trials))
        )

    def _donors_answers(
        self, editor: "Editor", index: pl.DataFrame, sites: Sequence[Site], count: int
    ) -> list[float | None]:
        """What attention or an MLP adds is judged by the stream that it is added to."""
        if self.telling is None:
            return [None] * len(sites)
        streams = [stream_of(site) if self.run.has(stream_of(site)) else site for site in sites]
        pairs = self.telling.first(count)
        outputs = self.scoring.outputs(
            editor, pairs, [interchange(self.run, site, index, pairs) for site in streams]
        )
        return [share_of(DONORS, pairs, each)["score"] for each in outputs]


def stream_of(site: Site) -> Site:
    return Site(STREAM_AFTER.get(site.name, site.name), site.layer)


def best(table: pl.DataFrame, method: str) -> dict[str, Any] | None:
    """An edit's best line where the answer is not formed, at the least strength that does nearly as well as any.

    A strong edit can work at a site that the model does not otherwise read.
    """
    lines = table.filter(~pl.col("formed"), method=method)
    if lines.is_empty():
        return None
    near = lines.filter(pl.col("merit") >= pl.col("merit").max() - 0.2 * pl.col("merit").max().abs())
    return near.sort("strength", "merit", descending=[False, True], maintain_order=True).row(0, named=True)
