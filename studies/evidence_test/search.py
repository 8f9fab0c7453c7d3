"""Choosing the mark, site and strength of each edit, on the half of the groups that does not score it."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from itertools import compress
from typing import TYPE_CHECKING, Any

import numpy as np
import polars as pl

from ...analyze.common.samples import site_table
from ...intervene.alignment.learning import interchange
from ...intervene.common.sample_edits import SampleEdit
from ...intervene.counterfactuals.pairing import Pairing, TooFewCases
from ...intervene.counterfactuals.scoring import GOAL, MARGIN, Counterfactuals, as_one_text
from ...intervene.counterfactuals.value_edits import ValueEdits
from ...schemas.sites import Site, parse_names
from .inquiry import VALUE_EDIT
from .marks import answering_marks

if TYPE_CHECKING:
    from ...extract.engine.editor import Editor

CASES, FEW_CASES = 30, 8
STRENGTHS = (1.0, 2.0, 4.0)
NEARLY = 0.8
"""The weakest strength is taken that does this share of what the best does."""
MAX_PLACES, FEW_LAYERS = 24, 9
FORMED = 0.25
"""A site may hold the answer if taking it whole from a donor gives the donor's answer this often."""
STREAM_AFTER = {"attn_out": "resid_mid", "mlp_out": "resid_post"}
Place = dict[str, Any]
"""A row of `evidence_sites`."""
SCHEMA: dict[str, Any] = {
    **dict.fromkeys(("at", "site"), pl.String),
    "layer": pl.Int64,
    "method": pl.String,
    **dict.fromkeys(("strength", "merit", "donors_answer", "by_answer"), pl.Float64),
    "formed": pl.Boolean,
    "n": pl.Int64,
}


class Search:
    """The two edits, at any of the marks of `index`. There is no value edit without `values`."""

    def __init__(
        self,
        pairing: Pairing,
        index: pl.DataFrame,
        values: ValueEdits | None,
        pairs: Counterfactuals,
        inputs: str,
    ) -> None:
        self.pairing, self.run, self.scoring, self.alone = (
            pairing,
            pairing.run,
            pairing.scoring,
            pairing.rule.alone,
        )
        self.index, self.values, self.pairs, self.inputs = index, values, pairs, inputs
        self.strengths = STRENGTHS[:1] if self.scoring.chance(pairs) >= 1 / 3 else STRENGTHS
        """Between few answers, an edit that goes too far gives the same one as an edit that is right."""
        self.answering = answering_marks(self.run, index) if "mark" in index.columns else {"all"}
        self.table = pl.DataFrame(schema=SCHEMA)
        """`evidence_sites`: all that has been tried."""
        self.telling, self._told = None, dict[tuple[str, Site, int], float]()
        if self.scoring.can_move_answers and not self.alone:
            with suppress(TooFewCases):
                self.telling = pairing.telling(CASES)

    def samples(self, at: str) -> pl.DataFrame:
        return self.index if at == "all" else self.index.filter(pl.col("mark").is_in(parse_names(at)))

    def answers_at(self, at: str) -> bool:
        return not self.answering.isdisjoint(parse_names(at))

    def value_edit(
        self, at: str, site: Site, pairs: Counterfactuals, values: ValueEdits | None = None
    ) -> SampleEdit:
        values = values or self.values
        assert values
        samples, donors = pairs.samples(self.samples(at))
        return SampleEdit(site, samples, values.moves(site, samples, donors))

    def at_the_end(self, edit: SampleEdit) -> SampleEdit:
        """The same vectors where only the final norm and the unembedding read them: the edit's direct effect."""
        return replace(edit, site=Site("resid_post", self.run.manifest.model.n_layers - 1))

    def find(
        self, editor: "Editor", method: str, marks: Sequence[str], sites: Sequence[Site]
    ) -> Place | None:
        """An edit's best place where the answer is not formed. Of many, a few cases first choose the mark."""
        if len(marks) > 1 and len(marks) * len(sites) > MAX_PLACES:
            layers = sorted({site.layer for site in sites})
            few = {
                part[len(part) // 2] for part in np.array_split(layers, min(FEW_LAYERS, len(layers) // 2 + 1))
            }
            some, strength = [site for site in sites if site.layer in few], self.strengths[:2][-1]
            coarse = pl.concat(self._try(editor, method, at, some, FEW_CASES, strength) for at in marks)
            place = best(coarse.with_columns(pl.col("formed").fill_null(False)))
            marks = [place["at"] if place else marks[-1]]
            self.table = pl.concat([self.table, coarse.filter(pl.col("at") != marks[0])])
        tried = pl.DataFrame(schema=SCHEMA)
        for strength in self.strengths if method == VALUE_EDIT else [1.0]:
            tried = pl.concat(
                [tried, *(self._try(editor, method, at, sites, CASES, strength) for at in marks)]
            )
            if (place := best(tried)) and place["merit"] >= NEARLY:  # no stronger edit could be chosen
                break
        self.table = pl.concat([self.table, tried])
        return best(tried)

    def _try(
        self, editor: "Editor", method: str, at: str, sites: Sequence[Site], count: int, strength: float
    ) -> pl.DataFrame:
        pairs, by_value = self.pairs.first(count), method == VALUE_EDIT
        if by_value:
            edits = [
                each.adding(strength * each.values)
                for each in (self.value_edit(at, site, pairs) for site in sites)
            ]
        else:
            edits = [interchange(self.run, site, self.samples(at), pairs) for site in sites]
        merits = np.array(self.scoring.merits(editor, pairs, edits))
        asked = (merits >= FORMED) | (count == CASES)  # the first look has no need to know about the others
        told = self._donors_answers(editor, at, list(compress(sites, asked)), count)
        shares = np.array([told.get(site, np.nan) for site in sites])
        by_answer, formed = np.full(len(sites), np.nan), ~(shares < FORMED) & self.scoring.can_move_answers
        if self.alone:
            formed = np.full(len(sites), self.answers_at(at))
            if by_value and formed.all():  # formed where the direct effect is at least half of the whole
                before, *direct = self.scoring.merits(
                    editor, pairs, [lambda pair: [], *map(self.at_the_end, edits)]
                )
                by_answer = np.array(direct)
                formed = (merits - before > MARGIN) & (by_answer - before >= (merits - before) / 2)
        else:  # such a site may hold all the inputs and no answer yet, and then an edit of the answer does far less
            doubtful = np.flatnonzero(formed & (merits >= 0.5) & by_value)
            if others := self._of_the_answer(at, pairs, [edits[each] for each in doubtful], strength):
                by_answer[doubtful] = self.scoring.merits(editor, pairs, others)
                formed &= ~(by_answer < merits / 2)
            for each in (
                doubtful[formed[doubtful]] if self.scoring.by_contrast and not self.answers_at(at) else ()
            ):
                formed[each] = (
                    not shares[each] - self._blindly(editor, at, sites[each], count, strength) < FORMED
                )
        rows = site_table(sites).with_columns(
            at=pl.lit(at), method=pl.lit(method), strength=strength if by_value else None, n=len(pairs)
        )
        figures = {"merit": merits, "donors_answer": shares, "by_answer": by_answer}
        figures["formed"] = np.where(asked, formed, np.nan)
        return rows.with_columns(**figures).fill_nan(None).select(*SCHEMA).cast(pl.Schema(SCHEMA))

    def _blindly(self, editor: "Editor", at: str, site: Site, count: int, strength: float) -> float:
        """How often the donor's answer leads after the value edit, which knows nothing of the donor's question.

        It does where the model takes one question for another. That much shows nothing of what a site holds.
        """
        if self.telling is None:
            return 0
        edit = self.value_edit(at, site, pairs := self.telling.first(count))
        return self.scoring.donors_answers(editor, pairs, [edit.adding(strength * edit.values)])[0]

    def _of_the_answer(
        self, at: str, pairs: Counterfactuals, edits: list[SampleEdit], strength: float
    ) -> list[SampleEdit]:
        """In the place of some value edits, the same of the answer; or none, if the answers seldom repeat."""
        if not edits or self.telling is None or not (answers := self._answers):
            return []
        samples, goals = (
            pairs.samples(answers.index.filter(pl.col("mark").is_in(parse_names(at))))[0],
            pairs.expected[GOAL],
        )
        aimed = samples.with_columns(_answer=goals.gather(samples["_pair"]))
        if np.mean(list(map(answers.allows, samples.to_dicts(), aimed.to_dicts()))) < NEARLY:
            return []
        return [each.adding(strength * answers.moves(each.site, samples, aimed)) for each in edits]

    @cached_property
    def _answers(self) -> ValueEdits | None:
        if not (label := self.scoring.answer_label(self.run)):
            return None
        texts = [as_one_text(self.run, each) for each in self.index[self.run.answers.whole(label)]]
        index = self.index.with_columns(_answer=pl.Series(texts, dtype=pl.String).fill_null(""))
        return ValueEdits(self.run, index, "_answer", self.inputs, None, None, self.pairing.seed)

    def _donors_answers(
        self, editor: "Editor", at: str, sites: Sequence[Site], count: int
    ) -> dict[Site, float]:
        """What attention or an MLP adds is judged by the stream that it is added to."""
        if self.telling is None:
            return {}
        if new := [site for site in sites if (at, site, count) not in self._told]:
            streams, pairs = (
                [stream_of(site) if self.run.has(stream_of(site)) else site for site in new],
                self.telling.first(count),
            )
            edits = [interchange(self.run, site, self.samples(at), pairs) for site in streams]
            for site, share in zip(new, self.scoring.donors_answers(editor, pairs, edits), strict=True):
                self._told[at, site, count] = share
        return {site: self._told[at, site, count] for site in sites}


def stream_of(site: Site) -> Site:
    return Site(STREAM_AFTER.get(site.name, site.name), site.layer)


def best(table: pl.DataFrame) -> Place | None:
    """The best row where the answer is not formed, at the least strength that does nearly as well as any.

    A strong edit can work at a site that the model does not otherwise read.
    """
    if (rows := table.filter(~pl.col("formed"))).is_empty():
        return None
    near = rows.filter(pl.col("merit") >= pl.col("merit").max() - (1 - NEARLY) * pl.col("merit").max().abs())
    merit = pl.col("merit") - 0.05 * pl.col("at").str.contains(",")  # one mark says more than several
    return near.sort("strength", merit, descending=[False, True], maintain_order=True).row(0, named=True)
