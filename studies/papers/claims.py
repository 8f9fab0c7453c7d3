"""What each paper reports, beside what the store's tables give."""

from collections.abc import Iterator, Sequence
from typing import Any

import polars as pl

from ...analyze.common.result import Result
from ...analyze.common.sentences import figure, highest, last_words, p_text, pooled, with_interval
from ...analyze.probes.findings import judge
from ...schemas.sites import format_numbers
from .precedence_heads import OrderHeadsResult
from .regression_classes import CLASSES

PRECEDENCE = (
    "Yugeswardeenoo et al., Interpreting the Latent Structure of Operator Precedence in Language "
    "Models (Llama-3.2-3B-Instruct)"
)
REGRESSION = (
    "Kantamneni et al., How Do Transformers “Do” Math? A Study of Meaningful Intermediates for "
    "Linear Regression"
)
COLUMNS = ("The paper", "Here", "Control")
Row = tuple[str, str, str, str]


def _of(results: Sequence[Result], kind: str, /, **params: Any) -> list[Any]:
    return [
        each
        for each in results
        if each.kind == kind and all(each.params.get(k) == v for k, v in params.items())
    ]


def _lens_rows(result: Result) -> Iterator[Row]:
    table = result["lens_summary"].filter(within=1)
    parts = {"": pooled(table)}
    if "intermediate_overlaps" in table.columns:
        parts[", where it is no operand or answer"] = table.filter(intermediate_overlaps=False)
    for name, part in parts.items():
        rows = {row["targets"]: row for row in part.iter_rows(named=True)}
        if own := rows.get("target"):
            controls = f"shuffled {figure(rows['shuffled']['share'], '.0%')}"
            if own["p_value"] is not None:
                controls += f" ({p_text(own['p_value'])})"
            if "decoy" in rows:
                controls += f", decoy {figure(rows['decoy']['share'], '.0%')}"
            if own["own_output"]:
                controls += f"; not counted: {own['own_output']:,} that begin the model's own output"
            paper = "not reported" if name else "2,799 of 4,401 (64%)"
            yield (
                f"The intermediate is the top token in some layer{name}",
                paper,
                f"{own['detected']:,} of {own['n']:,}: {with_interval(own, 'share', '.0%')}",
                controls,
            )
    own = pooled(table).filter(targets="target").row(0, named=True)
    if own["detected"]:
        by_site = pooled(result["lens_detection"]).filter(within=1)
        layers = format_numbers(by_site.filter(pl.col("share") >= 0.01)["layer"].unique()) or "none"
        yield (
            "It does so in",
            "layers 16–27 of 28, peak at 18–19",
            f"layers {layers} of {result.summary['n_layers']} (at 1% or more), peak at "
            f"{highest(by_site, 'share')['layer']}",
            "",
        )
    if own["detected"] and own.get("mlp") is not None:
        shares = {
            name: f"{own[name] / own['detected']:.0%}"
            for name in ("mlp", "attention", "mlp_alone", "attention_alone")
        }
        yield (
            "The MLP brings it there",
            "in all cases",
            f"{shares['mlp']} by the stream; {shares['mlp_alone']} by its output alone",
            f"attention: {shares['attention']}; {shares['attention_alone']}",
        )


def _split(result: Result) -> str:
    where = result.params["where"]
    return ("random split" if result.params["cv"] == "random" else "grouped folds") + (
        f", where {where}" if where else ", all prompts"
    )


def precedence_rows(accuracy: pl.DataFrame, results: Sequence[Result]) -> Iterator[Row]:
    if judged := int(accuracy["prompts"].sum()):
        yield (
            "Prompts answered correctly",
            "4,401 of 8,547 (51%)",
            f"{accuracy['correct'].sum():,} of {judged:,} ({accuracy['correct'].sum() / judged:.0%})",
            "",
        )
    for result in _of(results, "lens", target="intermediate", at="last", example=None, tuned=None):
        rows = _lens_rows(result)
        if result.params.get("jacobian"):
            rows = (
                (f"By the Jacobian lens: {claim[0].lower()}{claim[1:]}", "not studied", *rest)
                for claim, _, *rest in rows
            )
        yield from rows  # type: ignore[misc]
    plain = {"by": None, "given": None, "test_where": None, "probe": None}
    for result in _of(results, "probe", target="intermediate", at="last", kind="linear", **plain):
        best, first = result.best.row(0, named=True), result.table.filter(site="resid_post", layer=0)["score"]
        early = f"{figure(first[0])} after layer 0; " if len(first) else ""
        yield (
            f"A linear probe reads it ({_split(result)})",
            "high R² after layer 0",
            f"{early}{with_interval(best)} at a site chosen on other samples, in layer {best['layer']}",
            judge(best),
        )
    for result in _of(results, "probe", target="evaluated", kind="logistic", **plain):
        rows = {
            row["site"]: row for row in result.table.filter(metric="accuracy", layer=0).iter_rows(named=True)
        }
        if {"resid_pre", "resid_mid"} <= rows.keys():
            after = rows["resid_mid"]
            control = (
                f"ceiling {figure(after['ceiling'], '.1%')}, inputs alone "
                f"{figure(after['baseline'], '.1%')}, shuffled {figure(after['control'], '.0%')}"
            )
            control += (
                f"; {result.summary['twin_share']:.0%} of test samples have a duplicate in training"
                if "twin_share" in result.summary
                else ""
            )
            yield (
                f"Layer 0 holds the order of evaluation ({_split(result)})",
                "100% after attention",
                f"{rows['resid_pre']['score']:.1%} before attention, {with_interval(after, form='.1%')} after",
                control,
            )
    for result in _of(results, OrderHeadsResult.kind):
        yield "Which heads of layer 0 bring it", "not studied", result.writers(), result.control()
    for result in _of(results, "umap", color="operator_label"):
        rows = result.table.filter(layer=0).drop_nulls("silhouette").to_dicts()
        yield (
            "Operators cluster by label",
            "after attention",
            "silhouette " + ", ".join(f"{row['silhouette']:z.2f} at {row['site']}" for row in rows),
            "shuffled " + ", ".join(f"{row['control']:z.2f}" for row in rows),
        )
    for result in _of(results, "swap", target="swapped_answer", layer=0):
        prompts, verdict = result.table.partition_by("example_id"), result.verdict()[0]
        if verdict and len(prompts) > 1:
            verdict = f"Over all {len(prompts)} prompts: {verdict}"
        for part in prompts[:3]:
            own = part.row(0, named=True)
            reached = (
                part.filter(pl.col("search") != "influence")
                .group_by("search", maintain_order=True)
                .agg(pl.col("least_k").count(), pl.len(), pl.col("least_k").min().alias("k"))
            )
            here = (
                "never"
                if own["least_k"] is None
                else f"with {own['least_k']:,} of {result.summary['width']:,} dimensions"
            )
            control = ", ".join(
                f"{name}: {hits} of {n} reached" + (f" (from k = {k})" if hits else "")
                for name, hits, n, k in reached.rows()
            )
            prompt = last_words(own["prompt"].strip().rpartition("\n")[2], 40)
            yield (
                f"A partial swap at {result.params['site']} turns “{prompt}” into {own['goal']}",
                "yes, with few dimensions",
                here,
                f"{control}. {verdict}".strip(),
            )


def regression_rows(models: pl.DataFrame, curves: pl.DataFrame) -> Iterator[Row]:
    def names(frame: pl.DataFrame) -> str:
        return (
            ", ".join(
                dict.fromkeys(f"({depth}, {width})" for depth, width in frame.select("depth", "width").rows())
            )
            or "none"
        )

    n, good = models.height, models.filter(pl.col("mse") < 0.001)
    steps = ", ".join(f"{each:,}" for each in models["steps"].drop_nulls().unique())
    yield (
        "How well did they train?",
        "25 models, 1,260,000 steps",
        f"{n} models ({models['seed'].n_unique()} seed of each shape), {steps} steps; {good.height} "
        "reach an MSE under 0.001",
        "predicting zero scores 0.035",
    )
    if good.height:
        by_context = (
            curves.filter(pl.col("run").is_in(good["run"].implode()), degree=2)
            .group_by("context")
            .agg(pl.col("r2").median())
            .sort("context")
        )
        yield (
            "Does the encoding of w improve with context?",
            "it rises, then levels off",
            "median R² of the models under 0.001: "
            + ", ".join(
                f"{r2:z.2f} at {context}"
                for context, r2 in by_context.filter(pl.col("context").is_in([1, 4, 16, 64])).rows()
            ),
            f"inputs alone {figure(good.select(pl.median('quadratic_baseline')).item())}",
        )
    by_width = models.group_by("width").agg(pl.col("quadratic_r2").median()).sort("width")
    yield (
        "Does the encoding of w rise with size?",
        "sharply; small models have none",
        "median R² by width: " + ", ".join(f"{r2:z.2f} at {width}" for width, r2 in by_width.rows()),
        f"untrained: at most {figure(models.select(pl.max('quadratic_untrained')).item())}",
    )
    yield (
        "Do degrees past 2 add anything?",
        "no gain",
        f"degree 5 gains at most {models.select((pl.col('degree5_r2') - pl.col('quadratic_r2')).max()).item():z.2f}",
        "",
    )
    yield (
        "Which hold w² (a gain of 0.1 or more)?",
        "(5, 2), (4, 32), (2, 8)",
        names(models.filter(pl.col("quadratic_r2") - pl.col("linear_r2") >= 0.1)),
        "",
    )
    encoding = models.filter(pl.col("quadratic_r2") >= 0.5)
    yield (
        "Is the best site an attention output?",
        "often",
        f"attn_out in {encoding['quadratic_site'].str.starts_with('attn').sum()} of the "
        f"{encoding.height} models with R² of 0.5 or more",
        "",
    )
    if good.height:
        medians = good.select(pl.col("tracking_r", "ood_mse", "ood_r2", "linear_r2").median()).row(
            0, named=True
        )
        yield (
            "Do probe error and model error fall together?",
            "in the best models",
            f"median correlation {figure(medians['tracking_r'])} in models with an MSE under 0.001",
            "",
        )
        yield (
            "Does the probe hold outside the training range?",
            "not probed",
            f"median R² {figure(medians['ood_r2'])}, with MSE {medians['ood_mse']:.2g}, in those models",
            f"inside it: R² {figure(medians['linear_r2'])}",
        )
    top = highest(models, "variance")
    yield (
        "How much of a site's variance does w explain?",
        "much of it at some sites",
        f"over half in {(models['variance'] > 0.5).sum()} of {n}; at most {top['variance']:z.2f}, in "
        f"({top['depth']}, {top['width']})",
        f"shuffled: at most {figure(models.select(pl.max('variance_control')).item())}",
    )
    for mode, claim, paper in (
        (
            "overwrite",
            "Does overwriting w set the slope?",
            "4 succeed, 3 partial, 2 with the sign lost, 16 fail",
        ),
        ("difference", "Does adding the difference?", "not tried"),
    ):
        counts = "; ".join(
            f"{name}: {count}" for name in CLASSES if (count := (models[f"{mode}_class"] == name).sum())
        )
        yield (
            claim,
            paper,
            f"{counts}. Succeeding: {names(models.filter(**{f'{mode}_class': 'succeeds'}))}",
            _edit_controls(models, mode),
        )
    if "align_score" in models.columns:
        top, others = (
            highest(models, "align_score"),
            models.select(pl.max("align_decoy", "align_untrained")).row(0),
        )
        yield (
            "Does interchanging a learned subspace?",
            "not tried",
            f"progress of 0.5 or more in {(models['align_score'] >= 0.5).sum()} of {n}; at most "
            f"{figure(top['align_score'])}, in ({top['depth']}, {top['width']})",
            f"toward a decoy: at most {figure(others[0])}; untrained: at most {figure(others[1])}",
        )
    pair = models.filter(pl.col("width").is_in([2, 8]), depth=4)
    if pair.height:
        yield (
            "Can equal variance go with unequal effect?",
            "(4, 2) and (4, 8)",
            "; ".join(
                f"(4, {row['width']}): variance {row['variance']:z.2f}, {row['overwrite_class']}"
                for row in pair.to_dicts()
            ),
            "",
        )


def _edit_controls(models: pl.DataFrame, mode: str) -> str:
    if f"{mode}_random" not in models.columns:
        return "the true w, and a random edit: figure 5"
    text = f"a random edit makes progress of at most {figure(models.select(pl.max(f'{mode}_random')).item())}"
    without = (
        ". As in the paper, with no control by the true w, "
        f"{(models['uncontrolled_class'] == 'succeeds').sum()} succeed"
    )
    return text + without * (mode == "overwrite")
