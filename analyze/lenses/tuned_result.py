"""A tuned lens, as a saved result."""

from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import polars as pl

from ...schemas.findings import Finding, Support
from ...schemas.sites import STREAM, Names, Numbers, Site, require_site, site_of
from ...store.disk.identity import changed_keys
from ...store.runs import Run
from ...store.stores import open_store
from ...system.errors import InputError
from ..common.overview import Overview, by_site
from ..common.result import Result
from ..common.sources import find_saved, take_up
from .translators import translate

if TYPE_CHECKING:
    import altair as alt

FORESIGHT = (
    "A tuned lens is trained to foresee the model's output. What it shows at a layer may be its own forecast from "
    "that layer, which the model has not yet made."
)


def model_of(run: Run) -> dict[str, Any]:
    """What tells whether another run is of the same model."""
    manifest = run.manifest
    known = manifest.model.model_dump(
        include={"name", "origin", "revision", "random_init", "n_layers", "config"}
    )
    hooks = manifest.signature.hooks if manifest.signature else []
    return known | {"weights": manifest.settings.weights, "dtype": manifest.settings.dtype, "hooks": hooks}


def _difference(ours: dict[str, Any], theirs: dict[str, Any]) -> str | None:
    """In another dtype the weights have another digest, so there only a commit on the Hub can vouch for them."""
    if ours["weights"] != theirs["weights"]:
        if ours["dtype"] == theirs["dtype"] or ours["name"] != theirs["name"]:
            return "other weights"
        commits = [
            each["revision"] for each in (ours, theirs) if each["origin"] == "hub" and not each["random_init"]
        ]
        if len(commits) < 2 or commits[0] is None or commits[0] != commits[1]:
            return "another dtype, so that its weights cannot be compared"
    if changed := [key for key in changed_keys(ours["config"], theirs["config"]) if "dtype" not in key]:
        return f"another {changed[0]}"
    return "other hooks" if ours["hooks"] != theirs["hooks"] else None


class TunedResult(Result):
    kind = "tuned"
    title = "Tuning a lens"
    caption = (
        "How far each layer's distribution is from the model's output, on texts that the lens was not fitted on. "
        "Lower is nearer. " + FORESIGHT
    )
    order = 1
    shown = ("tuned_results",)

    @property
    def function_name(self) -> str:
        return "tune_lens"

    @classmethod
    def for_run(cls, run: Run, wanted: Result | str) -> Self:
        """Given itself, its id, or `STORE:ID`. It must be of the run's model."""
        if isinstance(wanted, Result):
            found = cls.find(run, wanted)
        else:
            place, _, name = str(wanted).rpartition(":")
            found = cls([find_saved(open_store(place) if place else run.store, cls.kind, "tuned lens", name)])
        if difference := _difference(found.summary["model"], model_of(run)):
            raise InputError(
                f"{found.id} was tuned on another model, {found.summary['model']['name']}: that of the run "
                f"{run.name!r} has {difference}. Make a lens for it with tune-lens."
            )
        take_up(run, found.saved[0])
        return found

    @cached_property
    def _arrays(self) -> dict[str, np.ndarray]:
        return self.saved[0].arrays()

    @cached_property
    def sites(self) -> list[Site]:
        return list(map(site_of, self.table.to_dicts()))

    def _has(self, site: Site) -> bool:
        return str(site.array) in self._arrays or site == (
            "resid_post",
            self.summary["model"]["n_layers"] - 1,
        )

    def require_sites(self, sites: Sequence[Site]) -> None:
        for site in sites:
            require_site(site.name, STREAM)
            if not self._has(site):
                names = ",".join(self.table["site"].unique(maintain_order=True))
                raise InputError(
                    f"{self.id} has no map for {site.name} of layer {site.layer}. It was tuned for {names}, in layers "
                    f"{self.params['layers']}."
                )

    def sweep(self, run: Run, sites: Names | None, layers: Numbers | None) -> list[Site]:
        """The sites given, or else those of its own that the run has."""
        own = [site for site in self.sites if run.has(site)]
        kept = run.choose_layers({site.layer for site in own} if layers is None and own else layers)
        chosen = run.sweep(sites, kept, STREAM) if sites else [site for site in own if site.layer in kept]
        missing = [Site("resid_post", layer) for layer in kept if all(site.layer != layer for site in chosen)]
        self.require_sites(chosen + missing)
        return sorted(chosen + missing, key=lambda site: site.order)

    def translate(self, values: np.ndarray, site: str, layer: int) -> np.ndarray:
        """Activations (n, width) as the last layer's. `run.readout` gives their logits."""
        self.require_sites([place := Site(site, layer)])
        return (
            translate(values, self._arrays[str(place.array)]) if str(place.array) in self._arrays else values
        )

    def cautions(self, run: Run) -> list[str]:
        """For a use of it on this run."""
        record, notes = self.saved[0].record, [FORESIGHT]
        if (record.run, record.run_id) == (run.name, run.id):
            notes.append(f"{self.id} was fitted on most of this run's examples, so they are not held out.")
        return notes

    @property
    def tuned(self) -> pl.DataFrame:
        """Without the last layer's output, which needs no lens."""
        return self.table.filter(
            (pl.col("site") != "resid_post") | (pl.col("layer") < self.summary["model"]["n_layers"] - 1)
        )

    def _sentence(self) -> str:
        table = self.tuned
        lower, shown = (table["gain"] > 0).sum(), (table["ci_low"] > 0).sum()
        return (
            f"On {table['n'][0]:,} held-out samples, the tuned lens is nearer to the model's output than the plain "
            f"one at {lower} of {table.height} sites, and the 95% interval shows that at {shown}. Its KL divergence "
            f"averages {table['kl'].mean():.3g} nats over them, against {table['plain_kl'].mean():.3g}. It is "
            "trained to foresee the output, so it does not show what a layer has already computed."
        )

    def conclude(self) -> Finding:
        table = self.tuned
        return Finding(
            self._sentence(),
            Support.DESCRIBED,
            f"A lens trained to foresee the output comes nearer to it than the plain lens at "
            f"{(table['gain'] > 0).sum()} of {table.height} sites.",
            f"{table['kl'].mean():.2f}",
            f"nats is its mean KL divergence from the output on new texts, against {table['plain_kl'].mean():.2f}",
            measure="mean KL divergence from the output",
            estimate=table["kl"].to_numpy().mean(),
            control=table["plain_kl"].to_numpy().mean(),
            caveat=FORESIGHT,
        )

    def overview(self) -> Overview:
        table = self.table.drop("ci_low", "ci_high")  # that is of their difference
        return by_site("KL divergence from the output, in nats", table, {"kl": "tuned", "plain_kl": "plain"})

    def chart(self) -> "alt.TopLevelMixin":
        import altair as alt

        from ..common.drawing import BLUE, ORANGE, chart_of, colours, titled, tooltips, with_layer_axis

        frame, x = with_layer_axis(self.table)
        series = {"kl": "tuned", "plain_kl": "plain"}
        long = pl.concat(
            frame.select("x", "site", "layer", lens=pl.lit(name), value=column)
            for column, name in series.items()
        )
        ticks = [0, 0.5, 1, 2, 5, 10, 20, 50, 100, 200]
        chart = (
            chart_of(long)
            .mark_line(point=True)
            .encode(
                x,
                alt.Y(
                    "value:Q",
                    title="KL divergence from the output (nats)",
                    scale=alt.Scale(type="symlog"),
                    axis=alt.Axis(values=ticks, format="~g"),
                ),
                alt.Color("lens:N", title="Lens", scale=colours(list(series.values()), [BLUE, ORANGE])),
                tooltip=tooltips(long, "lens", "site", "layer", "value"),
            )
        )
        details = f"On {frame['n'][0]:,} held-out samples. The tuned lens is trained to foresee the output."
        return titled(chart.properties(width=560, height=280), "The tuned lens beside the plain one", details)
