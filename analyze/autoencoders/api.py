"""`features`: apply an autoencoder to a stored site, describe its features, and rank them by a label."""

from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Any, Self

import numpy as np
import polars as pl

from ...schemas import options as o
from ...schemas.examples import as_text
from ...schemas.options import Flag, Options
from ...schemas.sites import Names, Site, is_every_token, parse_marks
from ...store.added_sites import AddedSite, require_site_name
from ...store.labels.added import SITE
from ...store.runs import KEY, Run
from ...system.errors import InputError, listed, require_at_least, require_choice
from ...system.inputs import unrecorded
from ...system.terminal import caution, hushed
from ..common.asking import analysis
from ..common.classes import parse_value
from ..common.contexts import in_context, shortly
from ..common.pooling import FIXED, Texts, grouped_as
from ..common.result import Computed, fingerprint
from ..common.samples import choose_samples, codes, drop_missing, link, row_keys
from ..common.sentences import named_site
from ..probes.choices import is_measured, is_running_text, usual_group, without_shared_starts
from ..probes.inputs import Source, sparse_values
from .ranking import rank_features
from .ranking_result import RankingResult
from .result import FeatureResult

if TYPE_CHECKING:
    from .placing import MlpNorm

TOP, MOST_TOP = 10, 1000
POOR = 0.5
WAYS = ("high values", "low values")
PLACING = ("site", "layer", "predicts", "center")


class FeatureOptions(Options):
    sae: Annotated[
        Any,
        Flag(
            "An autoencoder's or transcoder's folder, or user/repo/folder on the Hub.", "FOLDER", saved=False
        ),
    ] = None
    name: Annotated[
        str | None, Flag("The site that its features become. Default: as in sae8, or the only one.", "NAME")
    ] = None
    site: Annotated[str | None, Flag("The site that it reads. Default: as its files say.", saved=False)] = (
        None
    )
    layer: Annotated[int | None, Flag("That site's layer.", saved=False)] = None
    predicts: Annotated[
        str | None, Flag("The site that a transcoder gives. Default: mlp_out.", "SITE", saved=False)
    ] = None
    center: Annotated[
        bool | None, Flag("Subtract each vector's mean first. Default: if it fits better.", saved=False)
    ] = None
    min_explained: Annotated[float, Flag("Refuse one that explains less of the variance.", saved=False)] = 0.3
    features: Annotated[
        o.Numbers | None, Flag("Show these features' top examples: 12,40.", "RANGES", saved=False)
    ] = None
    top: Annotated[int, Flag("How many top examples to keep for each feature.", "N")] = TOP
    target: Annotated[str | None, Flag("Rank the features by this label.", "LABEL")] = None
    positive: Annotated[Any, Flag("The class to rank by. Default: the last of two.", "CLASS")] = None
    pool: Annotated[str | None, Flag("Rank by the max or the mean over each text's tokens.")] = None
    at: Annotated[Names | None, Flag("Marks. Default: all; for a --target, last.", "MARKS", listed=True)] = (
        None
    )
    where: o.Where = None
    group: o.Group = None
    seed: o.Seed = 0

    def settled(self) -> Self:
        return replace(self, at=self.at or "all") if self.pool else self

    @property
    def relates_samples(self) -> bool:
        return self.target is not None


@analysis(FeatureOptions)
def features(run: Run, options: FeatureOptions) -> FeatureResult | RankingResult:
    """Encode a site with the autoencoder `sae`, and keep its features as the site `name`. Describe them, or rank them.

    Without `sae`, it takes features that the run already has. docs/reference/features.md describes each option.
    """
    return find_features(run, options, None)


def find_features(
    run: Run, options: FeatureOptions, mlp_norm: "MlpNorm | None"
) -> FeatureResult | RankingResult:
    from .encoding import chosen_features, feature_site

    require_at_least(1, top=options.top)
    if options.top > MOST_TOP:
        raise InputError(f"--top can be at most {MOST_TOP:,}.")
    misplaced = [name for name in PLACING if getattr(options, name) is not None]
    if options.sae is None and misplaced:
        raise InputError(
            f"--{misplaced[0]} goes with --sae. To choose among the run's features, give --name."
        )
    if options.target is None and any(
        each is not None for each in (options.positive, options.pool, options.group)
    ):
        raise InputError("--positive, --pool and --group are for ranking, so they need a --target.")
    if options.target is not None and options.features is not None:
        raise InputError("--target ranks all the features, and --features shows some. Give one.")
    if (
        options.target is not None and options.sae is not None
    ):  # a misspelt label should not wait for the long work
        require_choice("label", options.target, run.columns("examples", "tokens", "marks"))
    added = feature_site(run, options.name if options.sae is None else _add(run, options, mlp_norm))
    run = run.sparing([Site(*added.about.autoencoder.reads)] if added.about.autoencoder else [])
    if options.target is not None:
        with hushed():  # for the report's pages
            described(run, added, top=options.top)
        return _ranked(run, added, options).announce()
    focus = None if options.features is None else chosen_features(added, options.features)
    result = described(run, added, options.at, options.where, options.top, options.recompute).announce()
    return result.showing(focus) if focus else result


def _add(run: Run, options: FeatureOptions, mlp_norm: "MlpNorm | None") -> str:
    from .encoding import add_features
    from .formats import load_autoencoder
    from .placing import place, require_fitting

    if options.name is not None:
        require_site_name(options.name)
    loaded = load_autoencoder(options.sae)
    # The features are those of every token, and follow from no label.
    with unrecorded():
        whole = Run.open(run.store, run.name)
        placed = place(whole, loaded, options.site, options.layer, options.predicts, mlp_norm).at_its_best(
            options.center
        )
        require_fitting(placed, loaded, options.min_explained)
        name, notes = options.name or f"sae{placed.writes.layer}", []
        if placed.autoencoder.rule.center:
            notes.append(
                "The autoencoder is of a centred stream, so each vector's own mean is subtracted first."
            )
        if (
            loaded.reads
            and Site(*loaded.reads).array != placed.reads.array
            and not placed.autoencoder.rule.transcodes
        ):
            notes.append(
                f"Its files say that it is of {named_site(Site(*loaded.reads).columns)}, and not of this site."
            )
        if placed.explained < POOR:
            notes.append(
                "It leaves most of the variance unexplained, so its features miss much of what this site holds."
            )
        before = whole.additions.digest(SITE + name)
        add_features(placed, name, loaded.name, notes)
    run.forget_labels()
    if before and before != run.additions.digest(SITE + name):
        caution(
            f"This replaces the site {name}, and withdraws the results that read it. To keep both, give --name."
        )
    return name


def described(
    run: Run,
    added: AddedSite,
    at: Names | None = None,
    where: str | None = None,
    top: int = TOP,
    recompute: bool = False,
) -> FeatureResult:
    from .describing import describe

    marks = None if is_every_token(at) else ",".join(parse_marks(at))
    params = {"name": added.name, "at": marks, "where": where, "top": top}
    if where is not None:  # so that the labels that it reads are noted before a saved result is looked for
        run.scoped_sql().connect(run.scoped_sql().quoted(where)).close()
    return FeatureResult.obtain(run, params, None, lambda: describe(run, added, at, where, top), recompute)


def _ranked(run: Run, added: AddedSite, options: FeatureOptions) -> RankingResult:
    target, notes, tokens = str(options.target), [], None
    options = replace(options, at=options.at or "last")
    if options.pool:
        require_choice("pool", options.pool, FIXED)
        where = " and ".join(
            [f"({options.where})"] * bool(options.where) + ["position > 0"] * _outsized(added)
        )
        index, tokens = Texts.choose(run, options.at, where or None, [target, options.group])
    else:
        index = choose_samples(run, options.at, options.where, [target, options.group])
    index = drop_missing(index, [target], notes)
    if in_text := is_running_text(run, index, target):
        (index,) = without_shared_starts([index], None, notes)
    group = options.group or usual_group(
        run, index, grouped_as(options.at, bool(options.pool)), target, None, in_text, notes
    )
    labels, sides = _labels(index[target], options.positive)
    positive = sides[0] if sides else None

    def compute() -> Computed:
        texts = None if tokens is None else Texts.of(run, tokens, index)
        values = sparse_values(run, Source(added.site, options.pool), index, texts)
        groups = link([row_keys(run, index), *([codes(index[group])] if group else [])])
        table, summary = rank_features(values, labels, groups, codes(index["example_id"]), options.seed)
        chosen = table["feature"].to_numpy()
        tops = index[values[:, chosen].toarray().argmax(0)]
        among = index if tokens is None else tokens.join(tops, on="example_id", how="semi")
        table = table.with_columns(example=_top_examples(run, added, among, chosen))
        ways = (
            pl.when(pl.col("sign") > 0).then(pl.lit((sides or WAYS)[0])).otherwise(pl.lit((sides or WAYS)[1]))
        )
        table = table.with_columns(sign=ways).rename({"sign": "goes_with"})
        table = table.select(pl.lit(target).alias("target"), pl.lit(added.name).alias("site"), pl.all())
        return Computed({"ranking_results": table}, summary | {"positive": positive, "group": group}, notes)

    params = options.saved(name=added.name, positive=positive)
    chosen = [fingerprint(index if tokens is None else tokens, *KEY), group]
    return RankingResult.obtain(run, params, chosen, compute, options.recompute)


def _top_examples(run: Run, added: AddedSite, among: pl.DataFrame, chosen: np.ndarray) -> pl.Series:
    values = added.sparse(rows := added.keys(among))[:, chosen].toarray()
    best = np.where(added.outsized(rows)[:, None], -1, np.abs(values)).argmax(0)
    return in_context(run, among.select(KEY)[best]).select(shortly()).to_series()


def _outsized(added: AddedSite) -> bool:
    return bool(added.about.autoencoder and added.about.autoencoder.outsized)


def _labels(column: pl.Series, named: Any) -> tuple[np.ndarray, tuple[str, str] | None]:
    """Numbers; or whether each is the positive class, with the names of the two sides."""
    if named is None and is_measured(column):
        return column.cast(pl.Float64).to_numpy(), None
    classes = column.unique().sort().to_list()
    if named is None and len(classes) > 2:
        raise InputError(
            f"{column.name} has {len(classes):,} classes. Name one to rank by with --positive: {listed(classes)}."
        )
    positive = classes[-1] if named is None else parse_value(named, classes)
    others = [as_text(each) for each in classes if each != positive]
    return (column == positive).to_numpy(), (
        as_text(positive),
        others[0] if len(others) == 1 else f"all but {as_text(positive)}",
    )
