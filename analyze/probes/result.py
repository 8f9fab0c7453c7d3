"""A probe's result: its tables, its chart, and the fitted probes."""

import os
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import polars as pl

from ...schemas.examples import as_text
from ...schemas.findings import Finding
from ...schemas.sites import Site, from_the_end, make_site
from ...store.runs import Run
from ...system.errors import InputError, listed, require_choice
from ...system.terminal import say
from ..common.overview import Overview, by_site, renamed, sliced
from ..common.result import Result
from ..common.samples import by_column, site_keys
from ..common.sentences import capitalised, named_site
from .alarms import negatives_needed
from .exporting import require_probe_file, write_probe
from .findings import (
    HEADLINES,
    NAMES,
    SERIES,
    of_one,
    of_slices,
    on_its_training_samples,
    with_chosen,
    with_rates,
)
from .fitted import FittedProbe
from .inputs import Source

if TYPE_CHECKING:
    import altair as alt

SCHEMA: dict[str, Any] = {
    **dict.fromkeys(("score", "ci_low", "ci_high", "p_value", "chance", "control", "baseline"), pl.Float64),
    "baseline_kind": pl.String,
    **dict.fromkeys(("margin", "margin_low", "margin_high", "ceiling", "penalty"), pl.Float64),
    "degree": pl.Int64,
    "polynomial": pl.List(pl.Float64),
}
NOT_HELD_OUT = "so the scores are not held out"
HEADLINE = pl.col("metric").is_in(list(HEADLINES))
RATES = pl.col("metric").is_in(["tpr", "fpr"])
HIGHEST_DEGREE = pl.col("degree").eq_missing(pl.col("degree").max())


def results_table(lines: list[dict[str, Any]]) -> pl.DataFrame:
    table = pl.DataFrame(lines, schema_overrides=SCHEMA, infer_schema_length=None)
    first = [*table.columns[: table.columns.index("site")], *site_keys(table)]
    return table.select(*first, pl.exclude(first)).with_columns(pl.col("^threshold$").cast(pl.Float64))


def source_keys(table: pl.DataFrame) -> list[str]:
    """`site_keys`, and any pooling. A label that splits the result comes before the site, whatever its name."""
    return site_keys(table) + ["pool"] * ("pool" in table.columns[table.columns.index("site") :])


def best_table(best: pl.DataFrame, results: pl.DataFrame, by: str | None) -> pl.DataFrame:
    """A best site takes the least p-value of its sweep, and the control of the site that it names."""
    keys = ["metric", "degree", *([by_column(by)] if by else [])]
    known = results.select(*keys, *source_keys(results), "control", pl.col("p_value").min().over(keys))
    joined = best.drop("control", "p_value").join(
        known, on=[*keys, *source_keys(best)], nulls_equal=True, maintain_order="left"
    )
    return joined.select(best.columns).drop("penalty", "polynomial")


def array_name(source: Source, part: int, name: str) -> str:
    return f"{source}/{part}/{name}"


class ProbeResult(Result):
    kind = "probe"
    title = "Probe"
    caption = (
        "The score on samples that the probe was not fitted on, unless the axis says otherwise. It means something "
        "only above the other lines: what the same probe reads from the inputs with no model, and what it does with "
        "shuffled labels."
    )
    order = 2
    version = 2
    about = "target"
    shown = ("probe_results", "probe_best")

    @classmethod
    def find(cls, run: Run, wanted: Result | str) -> Self:
        """For the commands that apply a probe, or steer by it."""
        if isinstance(wanted, str) and (":" in wanted or wanted.endswith(".safetensors")):
            raise InputError(
                "A probe is named by its analysis_id, and applies within its own store. For other texts, extract them "
                "into that store as another --run."
            )
        found = super().find(run, wanted)
        if "dimensions" in found.summary:
            raise InputError(f"{found.id} predicts a vector. Use its result's `fitted` from Python.")
        return found

    @property
    def function_name(self) -> str:
        return "apply_probe" if "probe" in self.params else "probe"

    @property
    def sources(self) -> list[Source]:
        lines = self.table.select(source_keys(self.table)).unique(maintain_order=True).to_dicts()
        return [Source.of(line, self.pooled) for line in lines]

    @property
    def sites(self) -> list[Site]:
        return list(dict.fromkeys(source.site for source in self.sources))

    @property
    def pooled(self) -> bool:
        return bool(self.params.get("pool"))

    @cached_property
    def _arrays(self) -> dict[str, np.ndarray]:
        if len(self.saved) > 1 or self.params.get("given") or "probe" in self.params:
            raise InputError("Only a probe of one run, without --given, has fitted weights that apply alone.")
        return self.saved[0].arrays()

    def fitted(
        self,
        site: str,
        layer: int | None = None,
        head: int | None = None,
        *,
        by: Any = None,
        pool: str | None = None,
    ) -> FittedProbe:
        """The probe at a site. One split `by` a label needs its value, and one of several pools its `pool`."""
        chosen: Any = next((each for each in self.sites if each.is_added and each.name == site), None)
        chosen = chosen or make_site(site, from_the_end(layer, self.summary.get("n_layers", 0)), head)
        require_choice("site of this probe", str(chosen), map(str, self.sites))
        pools = [each.pool for each in self.sources if each.site == chosen]
        if pool is None and len(pools) > 1:
            raise InputError(
                f"This probe has the pools {listed(pools)}. Name one; or to steer, fit it with only one."
            )
        require_choice("pool of this probe", pool := pool or pools[0], pools)
        values = self.summary["by_values"]
        if self.params["by"]:
            by = by if isinstance(by, bool | int | float | None) else str(by)
            require_choice(f"value of {self.params['by']} for this probe", by, values)
        prefix = array_name(Source(chosen, pool), values.index(by) if self.params["by"] else 0, "")
        own: dict[str, Any] = {
            name.removeprefix(prefix): each for name, each in self._arrays.items() if name.startswith(prefix)
        }
        classes = self.summary["classes"]
        own |= {"threshold": own["threshold"].item()} if "threshold" in own else {}
        positive = self.summary.get("positive", 1) if len(classes) == 2 else None
        return FittedProbe(self.params["kind"], classes, **own, pool=pool, positive=positive)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the probe of the site that the finding names, as .safetensors."""
        path, record = require_probe_file(path, self.params, len(self.saved)), self.saved[0].record
        source = Source.of(self.best.row(0, named=True), self.pooled)
        about = source.columns | {name: self.params.get(name) for name in ("target", "at", "where", "fpr")}
        about |= {"model": record.model and record.model.name, "analysis_id": self.id}
        about |= self.summary.get("reading", {})
        fitted = self.fitted(*source.site, pool=source.pool)
        if about["fpr"] and fitted.threshold is None:
            raise InputError(
                f"{path} is not written: a threshold for --fpr {about['fpr']:g} takes "
                f"{negatives_needed(about['fpr']):,} "
                "independent held-out negatives, and these are too few. Give more, or a larger --fpr."
            )
        write_probe(path, fitted, about)
        high = "" if fitted.positive is None else as_text(fitted.classes[fitted.positive])
        high = f", whose output is high for `{about['target']}` = {high}" * bool(high)
        say(f"Wrote {path}: the probe of {named_site(about)}{high}.")

    def displays(self) -> list[pl.DataFrame]:
        table, *best = super().displays()
        if "polynomial" in table.columns:
            terms = [
                " ".join(
                    f"{c:+.3g}·t^{power}" if power else f"{c:+.3g}" for power, c in enumerate(each or [])
                )
                for each in table["polynomial"].to_list()
            ]
            table = table.with_columns(polynomial=pl.Series(terms))
        return [each.drop("target") for each in (table, *(best if len(self.sources) > 1 else []))]

    @cached_property
    def best(self) -> pl.DataFrame:
        """The rows of `probe_best` that a sentence rests on: one for each run and value of `by`."""
        return self["probe_best"].filter(HEADLINE, HIGHEST_DEGREE)

    @property
    def held_out(self) -> bool:
        """False for a saved probe that was applied to examples that it was fitted on."""
        return not any(NOT_HELD_OUT in note for note in self.notes)

    @property
    def _scored(self) -> bool:
        return "probe_best" in self.tables and bool(self.best["score"].count())

    def conclude(self) -> Finding:
        params = self.params | {"embeddings": self.summary.get("embeddings", True)}
        if not self._scored:
            return Finding(f"A probe predicted {params['target']} for {self.table['n'][0]:,} samples.")
        if not self.held_out:
            return on_its_training_samples(self.best, params)
        if self.best.height > 1:
            return of_slices(self.best, params, len(self.saved))
        elsewhere = (params.get("test_where") or "probe" in params) and len(self.summary["classes"]) == 2
        auroc = next(
            self["probe_best"].filter(pl.lit(bool(elsewhere)), metric="auroc").iter_rows(named=True), None
        )
        sweep = self.table.filter(HEADLINE, HIGHEST_DEGREE)
        if params.get("best_k") and "probe_features" in self.tables:
            keys = source_keys(self.table)
            chosen = self["probe_features"].join(
                self.best, on=keys, how="semi", nulls_equal=True, maintain_order="left"
            )
            kind = "feature" if self.summary["autoencoders"].get(chosen["site"][0]) else "dimension"
            params = params | {"best_k": f"{chosen.height:,} {kind}{'s' * (chosen.height > 1)}"}
            found = with_chosen(
                of_one(self.best.row(0, named=True), auroc, sweep, params), chosen["feature"].to_list()
            )
        else:
            found = of_one(self.best.row(0, named=True), auroc, sweep, params)
        rates = {row["metric"]: row for row in self["probe_best"].filter(RATES).to_dicts()}
        if not rates:
            return found
        return with_rates(found, rates, params, self.summary["classes"][self.summary["positive"]])

    def overview(self) -> Overview:
        if not self._scored:
            return super().overview()
        best, by = self.best, self.params["by"]
        over = f"over {self.params['at']}{' tokens' * (self.params['at'] == 'all')}"
        title = (
            f"{capitalised(NAMES[best['metric'][0]])} {over if self.pooled else 'at ' + self.params['at']}"
        )
        if best.height == 1:
            rows, names = self.table.filter(HEADLINE, HIGHEST_DEGREE), dict(SERIES)
            if (caught := self.table.filter(metric="tpr")["score"]).count():
                rows, names["caught"] = rows.with_columns(caught=caught), "true-positive rate"
            found = by_site(title, rows, names, chosen=best.row(0, named=True))
            return replace(found, value=names.get("caught", found.value))
        best, names = sliced(best, by)
        series = dict(SERIES)
        if (caught := self["probe_best"].filter(metric="tpr")["score"]).count():
            best, series["caught"] = best.with_columns(caught=caught), "true-positive rate"
        keys = ["run"] * (len(self.saved) > 1) + ["layer", "head", "site"] + ["pool"] * self.pooled
        rows = renamed(best, names | {name: name for name in keys} | series)
        return Overview(
            f"{title}, each at a site chosen on other samples",
            rows,
            series.get("caught", "probe"),
            ranked=False,
        )

    def details(self) -> list[pl.DataFrame]:
        """Without `p_value`, which is of a test of its own, and can be small beside a score at chance."""
        table = self.displays()[0].sort(~HEADLINE, "metric", maintain_order=True)
        table = table.drop(
            "p_value", "penalty", "baseline_kind", "margin", "margin_low", "margin_high", strict=False
        )
        return [
            table.rename({old: new for old, new in SERIES.items() if new not in table.columns}, strict=False)
        ]

    def counts(self) -> str | None:
        if not self._scored or self.best.height > 1 or "probe" in self.params:
            return None
        return f"{self.best['n'][0]:,} samples were scored, each by a probe that was fitted without it."

    def chart(self) -> "alt.TopLevelMixin":
        from .chart import predictions_chart, probe_chart

        if "probe" in self.params and "error" not in (predictions := self["probe_predictions"]).columns:
            return predictions_chart(predictions, self.params["target"], self.pooled)
        depths = {each.record.run: each.record.summary["n_layers"] for each in self.saved}
        return probe_chart(self.table, self.params | {"held_out": self.held_out}, depths)
