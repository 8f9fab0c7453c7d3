"""What the four criteria share: the question, and the split between choosing sites and scoring them."""

import re
from dataclasses import dataclass, field
from typing import Any

import polars as pl

from ...analyze import ProbeResult, probe
from ...analyze.common.sentences import highest
from ...analyze.common.statistics import held_out_sql
from ...analyze.probes.choices import is_measured
from ...analyze.probes.findings import HEADLINES
from ...catalog.database import quote_text
from ...schemas.sites import Site
from ...store import Run

PROBED, SWEPT = 10_000, 0.4
"""Of more examples, about so many are probed. Of that share of those, the half that chooses is swept."""
MIN_ERRORS = 20
PASSES, FAILS, UNTESTED, DESCRIBES = "passes", "fails", "not tested", "describes"
NOT_SHOWN = "not shown at these sites"
VALUE_EDIT, PATCH, ALIGNED, ERASURE = "value edit", "patch from a donor", "learned subspace", "erasure"
APART, ELSEWHERE = f"{VALUE_EDIT}, apart from ", f"{VALUE_EDIT}, elsewhere"
OUTCOMES = re.compile(r"\b(correct|prediction|answer_logprob|against_logprob|preferred)\b", re.IGNORECASE)
WORDS = {
    "beats the inputs": "a probe beats the inputs alone",
    "beats an untrained model": "a probe beats an untrained model",
    "adds to the inputs and the answer": "a probe reads it with inputs and answer taken out",
    "probe error follows model error": "the probe errs where the model does",
    VALUE_EDIT: "add the difference of means",
    ELSEWHERE: "add the difference of means elsewhere",
    PATCH: "take another prompt's activation",
    ALIGNED: "take a learned subspace of it",
}


def in_words(test: str) -> str:
    """A test's name for a reader who has not got the manual."""
    if test.startswith(APART):
        return f"{WORDS[VALUE_EDIT]}, apart from {test.removeprefix(APART)}"
    return WORDS.get(test, test)


def line(criterion: int, test: str, verdict: str, site: Site | None = None, **figures: Any) -> dict[str, Any]:
    """A line of `evidence_results`."""
    return {
        "criterion": criterion,
        "test": test,
        "verdict": verdict,
        "site": site and site.name,
        "layer": site and site.layer,
    } | figures


def probed_share(samples: pl.DataFrame, target: str) -> float:
    """Enough for `PROBED` examples, for a tenth as many of the rarest class, and to score on errors."""
    share = PROBED / samples["example_id"].n_unique()
    if not is_measured(samples[target]):
        counts = samples.drop_nulls(target).group_by(target).agg(pl.n_unique("example_id"))
        share = max(share, PROBED / 10 / min(counts["example_id"], default=1))
    if "correct" in samples.columns:
        errors = samples.filter(correct=False)["example_id"].n_unique()
        share = max(share, 10 * MIN_ERRORS / errors) if errors >= MIN_ERRORS else share
    return min(share, 1)


@dataclass
class Inquiry:
    run: Run
    target: str
    at: str
    where: str | None
    sites: str
    layers: str
    group: str
    seed: int
    share: float
    """Of the examples, which the probes read."""
    parts: list[str] = field(default_factory=list)
    """The ids of the probes that it has saved."""

    @property
    def held_out(self) -> str:
        """The half of the groups on which sites are scored. They are chosen on the other half."""
        return held_out_sql(self.group, self.seed)

    def half(self, held_out: bool, where: str | None) -> str:
        return f"({where or 'true'}) and {'' if held_out else 'not '}{self.held_out}"

    def samples(self, held_out: bool) -> pl.DataFrame:
        return self.run.samples(at=self.at, where=self.half(held_out, self.where))

    def probe(self, run: Run, site: Site | None = None, **options: Any) -> ProbeResult:
        """A sweep within the choosing half; or at one site, a probe fitted there and scored on the other."""
        where = self.where
        if run is not self.run and where and OUTCOMES.search(where):  # the same examples, whatever it answers
            where = (
                "example_id in (select example_id from examples where run = "
                f"{quote_text(self.run.name)} and ({where}))"
            )
        if self.share < 1:
            share = self.share * (1 if site else SWEPT)
            where = f"({where or 'true'}) and md5('{self.seed} ' || example_id) < '{int(share * 16**8):08x}'"
        if site is None:
            options |= {"where": self.half(False, where), "sites": self.sites, "layers": self.layers}
        else:
            options |= {"where": where, "test_where": self.held_out, "sites": site.name, "layers": site.layer}
        result = probe(run, target=self.target, at=self.at, group=self.group, seed=self.seed, **options)
        self.parts.append(result.id)
        return result

    def choose_and_score(self, run: Run, **options: Any) -> tuple[Site, ProbeResult, ProbeResult]:
        """The best site on the choosing half, that sweep, and the probe scored there."""
        swept = self.probe(run, **options)
        best = highest(headline(swept), "score")
        site = Site(best["site"], best["layer"])
        return site, swept, self.probe(run, site, **options)


def headline(result: ProbeResult) -> pl.DataFrame:
    """A probe's lines for the metric that a verdict rests on."""
    return result.table.filter(pl.col("metric").is_in(list(HEADLINES)))
