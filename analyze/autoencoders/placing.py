"""Where in a run an autoencoder belongs, and whether it fits there."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import polars as pl
import torch

from ...schemas.sites import SITES, VECTORS, Site, from_the_end, require_site
from ...store.rounding import Ruined
from ...store.runs import Run
from ...system.errors import InputError
from ..common.outliers import outsized
from ..common.sentences import named_site
from .autoencoder import Autoencoder
from .formats import MLP_INPUT, NORMED, Loaded

TESTED, TRIED = 2048, 256
"""The tokens that the fit is measured on; and that each other site is tried on, if it fails."""
PLACES = tuple(name for name in VECTORS if name != "head_out")
MlpNorm = Callable[[int], tuple[np.ndarray, np.ndarray] | None]
"""For a layer, the gain and shift of the norm before its MLP, if it has one."""


@dataclass(frozen=True)
class Placed:
    """An autoencoder at a site, with some distinct tokens to measure it on."""

    run: Run
    autoencoder: Autoencoder
    reads: Site
    writes: Site
    tokens: pl.DataFrame

    @cached_property
    def _values(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Its inputs and its aims, without the outsized tokens that would decide a variance; and which those are."""
        inputs, aims = (self.run.values(site, self.tokens) for site in (self.reads, self.writes))
        usual = ~outsized(inputs) & ~outsized(aims)
        return inputs[usual], aims[usual], ~usual

    @property
    def inputs(self) -> np.ndarray:
        return self._values[0]

    @property
    def first_are_outsized(self) -> bool:
        large = self._values[2][(self.tokens["position"] == 0).to_numpy()]
        return bool(2 * large.sum() > len(large))

    @cached_property
    def explained(self) -> float:
        inputs, aims, _ = self._values
        if not (spread := np.square(aims - aims.mean(0), dtype=float).sum()):
            raise InputError(f"{named_site(self.writes.columns)} is the same at all of the run's tokens.")
        return float(1 - np.square(self.autoencoder.errors(inputs, aims), dtype=float).sum() / spread)

    def at_its_best(self, center: bool | None) -> "Placed":
        """Files often do not say that they are of a centred stream. Centring spares any other one dimension's error."""
        # TransformerLens centres only what is written to the stream, and only before a LayerNorm.
        if center is None and (self.writes.name not in SITES or self.run.manifest.readout.norm != "layer"):
            center = False
        center = True if center is None and self.autoencoder.rule.center else center
        centred = replace(self, autoencoder=self.autoencoder.changed(center=center is not False))
        if center is not None:
            return centred
        gain = max(0.02, 4 / self.autoencoder.width)
        return centred if 1 - centred.explained < (1 - gain) * (1 - self.explained) else self


def place(
    run: Run,
    loaded: Loaded,
    site: str | None,
    layer: int | None,
    predicts: str | None,
    mlp_norm: MlpNorm | None,
) -> Placed:
    """Where the user says, or else its files."""
    autoencoder, model = loaded.autoencoder, run.manifest.model
    before_mlp = "resid_pre" if model.parallel else "resid_mid"
    name, own_layer = loaded.reads or (None, None)
    if site is not None and not (site == before_mlp and name in (NORMED, MLP_INPUT)):
        require_site(name := site, [*PLACES, MLP_INPUT])
    layer = own_layer if layer is None else from_the_end(layer, model.n_layers)
    if name is None or layer is None:
        fitting = [
            each
            for each in _stored(run, autoencoder)
            if name in (None, each.name) and layer in (None, each.layer)
        ]
        if len(fitting) != 1:
            raise InputError(
                f"The files of {loaded.name} do not say which site it reads. Give --site and --layer."
            )
        name, layer = fitting[0]
    if not 0 <= layer < model.n_layers:
        raise InputError(
            f"{loaded.name} is for layer {layer}, and {model.name} has {model.n_layers}. {_other_model(run, loaded)}"
        )
    if (
        name not in ("z", "neurons") and autoencoder.width != run.width
    ):  # before a site is missed that would not fit
        raise _other_width(run, loaded, autoencoder.width, f"the stream of {model.name} has {run.width:,}")
    normed = name in (NORMED, MLP_INPUT)
    reads = writes = _as_stored(run, Site(before_mlp if normed else name, layer))
    if autoencoder.rule.transcodes or normed or predicts:
        require_site(output := predicts or (loaded.writes or ("mlp_out",))[0], PLACES)
        onward = loaded.writes[1] - loaded.reads[1] if loaded.reads and loaded.writes else 0
        writes, autoencoder = (
            _as_stored(run, Site(output, layer + onward)),
            autoencoder.changed(transcodes=True),
        )
    for each, width in ((reads, autoencoder.width), (writes, autoencoder.decoder.shape[1])):
        if run.width_of(each) != width:
            raise _other_width(run, loaded, width, f"{named_site(each.columns)} has {run.width_of(each):,}")
    if normed:
        autoencoder = _after_norm(run, autoencoder, layer, name == MLP_INPUT, mlp_norm)
    run = run.sparing([reads, writes])
    return Placed(run, autoencoder, reads, writes, _some_tokens(run))


def _other_width(run: Run, loaded: Loaded, width: int, ours: str) -> InputError:
    cause = _other_model(run, loaded) or "It is of another model or another site."
    return InputError(f"{loaded.name} has width {width:,}, and {ours}. {cause}")


def _stored(run: Run, autoencoder: Autoencoder) -> list[Site]:
    """The run's distinct sites that have its width."""
    sites = {
        each.array: each
        for layer in run.layers[::-1]
        for name in PLACES
        if run.has(each := Site(name, layer))
    }
    return sorted(
        (each for each in sites.values() if run.width_of(each) == autoencoder.width),
        key=lambda each: each.order,
    )


def _as_stored(run: Run, site: Site) -> Site:
    """A layer's input is the output of the one before, and the run may have it under either name."""
    same = [site, site.array, *[Site("resid_pre", site.layer + 1)] * (site.name == "resid_post")]
    if found := next(filter(run.has, same), None):
        return found
    raise InputError(
        f"The autoencoder needs {named_site(site.columns)}, which the run {run.name!r} lacks. Extract with "
        f"{site.name} in --sites and {site.layer} in --layers."
    )


def _after_norm(
    run: Run, autoencoder: Autoencoder, layer: int, with_gain: bool, mlp_norm: MlpNorm | None
) -> Autoencoder:
    if with_gain:
        if not mlp_norm:
            raise InputError(
                "This transcoder reads an MLP's input after the gain of its norm, which a store lacks. "
                "midstream.intervene.features takes that from the model."
            )
        if not (affine := mlp_norm(layer)):
            return autoencoder
        gain, shift = map(torch.from_numpy, affine)
        autoencoder = replace(autoencoder, tensors=autoencoder.tensors | {"gain": gain, "shift": shift})
    return autoencoder.changed(mlp_norm=run.manifest.readout.norm, eps=run.manifest.readout.eps)


def _some_tokens(run: Run) -> pl.DataFrame:
    """From all over the run, without reading all of its tokens into memory."""
    layout = run.manifest.layout
    count = int(np.clip(2 * TESTED * layout.n_examples / max(layout.n_rows, 1), 128, 2 * TESTED))
    tokens = (
        run.narrowed(run.sampled(count, "all", None, 0))
        .samples(at="all")
        .unique("row_id", maintain_order=True)
    )
    return tokens.select("example_id", "position", "row_id")[
        np.random.default_rng(0).permutation(tokens.height)[:TESTED]
    ]


def _other_model(run: Run, loaded: Loaded) -> str:
    ours, theirs = (str(each).rpartition("/")[2].lower() for each in (run.manifest.model.name, loaded.model))
    differs = loaded.model and ours != theirs.removesuffix("-small")
    return (
        f"Its files name the model {loaded.model}, and this run is of {run.manifest.model.name}."
        if differs
        else ""
    )


def require_fitting(placed: Placed, loaded: Loaded, least: float) -> None:
    if placed.explained >= least:
        return
    share = "none" if placed.explained <= 0 else f"only {placed.explained:.0%}"
    anyway = f" To use it even so, give --min-explained {np.floor(100 * placed.explained) / 100:.2f}."
    raise InputError(
        f"{loaded.name} does not fit: it explains {share} of the variance of {named_site(placed.writes.columns)}, so "
        f"its features would mean little. {_likely_cause(placed, loaded, least)}{anyway * (placed.explained > 0)}"
    )


def _likely_cause(placed: Placed, loaded: Loaded, least: float) -> str:
    run, rule, fits = placed.run, placed.autoencoder.rule, {}
    few = replace(placed, tokens=placed.tokens[:TRIED])
    if replace(few, autoencoder=placed.autoencoder.changed(center=not rule.center)).explained >= least:
        return f"It fits with --{'no-' * rule.center}center."
    for site in _stored(run, placed.autoencoder):
        moved = Site(placed.writes.name, placed.writes.layer + site.layer - placed.reads.layer)
        if site != placed.reads and (not rule.transcodes or run.has(moved)):
            with suppress(InputError, Ruined):
                fits[site] = (
                    replace(few, reads=site, writes=moved if rule.transcodes else site)
                    .at_its_best(None)
                    .explained
                )
    if fits and fits[best := max(fits, key=fits.__getitem__)] >= least:
        return f"It explains {fits[best]:.0%} elsewhere: try --site {best.name} --layer {best.layer}."
    if cause := _other_model(run, loaded) or loaded.doubt:
        return cause
    if "gemma" in run.manifest.model.family and placed.writes.name in ("mlp_out", "attn_out"):
        return f"In Gemma, {placed.writes.name} is taken after its norm, and this may have been trained before it."
    if "all" not in run.manifest.settings.at:
        return "The run stores only some marks, whose activations may vary too little: extract every token."
    return (
        "It fits no other stored site, so it is likely of another layer or model, or of other text than this; or it "
        "was trained with a BOS or a chat template that this run lacks."
    )
