"""`apply_probe` on new text: a score for the text, as the probe was trained, and one for every token."""

from typing import TYPE_CHECKING, Annotated, Any

import numpy as np
import polars as pl
from scipy.special import softmax

from ...analyze.common.asking import analysis
from ...analyze.common.classes import class_toward
from ...analyze.common.result import Computed
from ...analyze.common.sentences import highest
from ...analyze.probes import application
from ...analyze.probes.application import require_same_features
from ...analyze.probes.fitted import FittedProbe
from ...analyze.probes.inputs import Source
from ...analyze.probes.result import ProbeResult
from ...schemas import options as o
from ...schemas.examples import as_text
from ...schemas.options import Flag
from ...schemas.sampling import Sampling
from ...schemas.sites import SITES, Site, choose_layers, require_site
from ...schemas.vocabulary import spell_out
from ...store.runs import Run
from ...system.errors import InputError, require_choice
from ...system.inputs import remark
from ..common.experiment import ModelOptions, OpenEditor, obtain_with_model
from ..common.featurizers import Featurizer
from ..common.new_prompts import NewPrompts, Text, read_texts
from .reading import Reading, continued, reading_of
from .result import MonitorResult

if TYPE_CHECKING:
    from ...extract.engine.editor import Editor

OUTLYING = 10
FOR_TEXTS = (
    *("text_column", "site", "layer", "head", "pool", "value", "chat", "chat_kwargs", "system"),
    *("max_new_tokens", "temperature", "top_p", "encoding"),
)


class MonitorOptions(ModelOptions):
    probe: application.SavedProbe
    at: application.ProbesMarks = None
    where: o.Where = None
    prompt: Annotated[Any, Flag("New text, of which every token is scored.", "TEXT")] = None
    prompts: o.Prompts = None
    text_column: o.TextColumn = None
    site: Annotated[str | None, Flag("The site to read in new text. Default: the probe's best.")] = None
    layer: Annotated[int | None, Flag("Its layer.")] = None
    head: Annotated[int | None, Flag("Its head, for a probe of z.")] = None
    pool: Annotated[str | None, Flag("Its pooling, for a probe of several.")] = None
    value: Annotated[Any, Flag("The class to score. Default: the positive one of two.")] = None
    chat: o.NewChat = None
    chat_kwargs: o.ChatKwargs = None
    system: o.System = None
    max_new_tokens: Annotated[int | None, Flag("Also generate and score up to this many tokens.", "N")] = None
    temperature: o.Temperature = None
    top_p: o.TopP = None
    other_model: o.OtherModel = False
    encoding: o.Encoding = None


@analysis(MonitorOptions)
def apply_probe(run: Run, options: MonitorOptions) -> ProbeResult | MonitorResult:
    """Score new text, and every token of it, with a saved probe, through the run's model.

    With no `prompt` or `prompts` this is `midstream.analyze.apply_probe`, which needs no model.
    """
    prompts = options.prompts
    if options.prompt is None and prompts is None:
        if used := [name for name in FOR_TEXTS if getattr(options, name) is not None]:
            raise InputError(f"--{used[0].replace('_', '-')} is for new text: give --prompt or --prompts.")
        return application.apply_probe(
            run,
            probe=options.probe,
            at=options.at,
            where=options.where,
            recompute=options.recompute,
            other_model=options.other_model,
        )
    if options.at is not None or options.where is not None:
        raise InputError(
            "--at and --where choose among the run's samples. In new text, every token is scored."
        )
    if options.max_new_tokens is None and (options.temperature is not None or options.top_p is not None):
        raise InputError("--temperature and --top-p go with --max-new-tokens.")
    sampling = (
        None
        if options.max_new_tokens is None
        else Sampling.of(options.max_new_tokens, options.temperature, options.top_p, None, options.seed)
    )
    source = ProbeResult.to_apply(run, options.probe, options.other_model)
    place, fitted = _choose_probe(
        run,
        source,
        {"site": options.site, "layer": options.layer, "head": options.head, "pool": options.pool},
    )
    target, classes = source.params["target"], fitted.classes
    if options.value is not None and not classes:
        raise InputError(f"--value chooses a class, and the probe predicts {target} as a number.")
    named = (
        classes[fitted.positive] if options.value is None and fitted.positive is not None else options.value
    )
    toward = class_toward(classes, target, named) if classes else None
    texts = NewPrompts(
        run,
        read_texts(options.prompt, prompts, options.text_column, options.encoding),
        options.chat,
        options.chat_kwargs,
        options.system,
    )
    params = {"probe": source.id, "value": None if toward is None else str(toward), **place.columns}
    params |= texts.params(options.prompt) | (sampling.model_dump(exclude={"samples"}) if sampling else {})
    params["other_model"] = options.other_model
    params |= {"pool": fitted.pool} if fitted.pool else {}
    reading = reading_of(run, source, fitted.pool)
    remark(
        f"The probe was fitted at {source.params['at']} of the prompts of {source.saved[0].record.run!r}, and its "
        "measured score holds only there. On other tokens and other text its output is untested, and can be far too "
        "sure."
    )

    def compute(open_editor: OpenEditor) -> Computed:
        with open_editor() as editor:
            given = texts.encode(editor, options.max_new_tokens or 0)
            whole = continued(editor, given, sampling) if sampling else given
            tokens, scores = _score(editor, given, whole, place, fitted, toward, reading)
        measure = "value" if not classes else "probability" if fitted.kind == "logistic" else "margin"
        prompts = pl.DataFrame({"prompt_id": range(len(given)), "prompt": [each.prompt for each in given]})
        results = tokens.group_by("prompt_id").agg(
            n_tokens=pl.len().cast(pl.Int64), last=pl.last("score"), median=pl.median("score")
        )
        results = prompts.hstack(scores).join(results, on="prompt_id", maintain_order="left")
        tables = {"monitor_tokens": tokens, "monitor_results": results}
        return Computed(tables, {"target": target, "measure": measure, "reading": reading.words})

    return obtain_with_model(MonitorResult, run, options, compute, params, texts.digest)


def _choose_probe(run: Run, source: ProbeResult, wanted: dict[str, Any]) -> tuple[Site, FittedProbe]:
    """The one that its finding names; or the best of those at the site, layer, head and pool that were named."""
    if source.params["kind"] in ("taylor", "reverse") or source.params["by"]:
        raise InputError(
            "A monitor needs one probe that predicts its target: not taylor or reverse, and no --by."
        )
    lines = source.table.filter(metric=source.best["metric"][0])
    count = lines.height
    for name, value in wanted.items():
        if value is not None:
            valid = lines[name].drop_nulls().unique(maintain_order=True) if name in lines.columns else []
            require_choice(f"{name} of this probe", value, valid)
            lines = lines.filter(pl.col(name) == value)
    place, pool = Source.of(
        source.best.row(0, named=True) if lines.height == count else highest(lines, "score"), source.pooled
    )
    if place.is_added:
        require_same_features(run, source, [place])
        Featurizer.of(run, place.name)
    else:
        require_site(place.name, (*SITES, "z", "neurons"))
    choose_layers(place.layer, range(run.manifest.model.n_layers))
    fitted = source.fitted(*place, pool=pool)
    if place.name in SITES and len(fitted.weights) != run.width:
        raise InputError(f"The probe has width {len(fitted.weights)}, and the model has width {run.width}.")
    return place, fitted


def _score(
    editor: "Editor",
    given: list[Text],
    whole: list[Text],
    place: Site,
    fitted: FittedProbe,
    toward: Any,
    reading: Reading,
) -> tuple[pl.DataFrame, pl.DataFrame]:
    """A table of the tokens, and each text's own score. `whole` has the texts with whatever the model added."""
    from ...extract.engine.variants import Variant

    site, sequences = place.array if place.name == "z" else place, [each.tokens for each in whole]
    made = Featurizer.of(editor.run, place.name) if place.is_added else None
    editor.open_up([site := made.reads if made else site])
    frames, scores, flags = [], [], []
    for prompt, text, found in zip(
        given, whole, editor.read(list(map(Variant, sequences)), [site]), strict=True
    ):
        values, sequence = found[site], text.tokens
        norms, values = np.linalg.norm(values, axis=1), made.features(values) if made else values
        if place.head is not None:
            values = np.split(values, editor.engine.adapter.inner.heads, axis=1)[place.head]
        own = values[reading.positions(text)]
        pooled = fitted.pooled(own) if len(own) else None
        scores.append(None if pooled is None else _columns(fitted, pooled, toward)["score"][0])
        if fitted.threshold is not None:
            flags.append(None if pooled is None else bool(fitted.lead(pooled)[0] > fitted.threshold))
        positions = np.arange(len(sequence))
        columns = {"position": positions, "token_id": sequence.astype(np.int64)}
        columns |= {
            "token": spell_out(editor.run.tokenizer, sequence.tolist()),
            "generated": positions >= len(prompt.tokens),
        }
        frame = pl.DataFrame(columns | _columns(fitted, values, toward) | {"norm": norms})
        frames.append(frame.select(pl.lit(text.id, pl.Int64).alias("prompt_id"), pl.all()))
    table = pl.concat(frames).with_columns(
        outlier=pl.col("norm") > OUTLYING * pl.col("norm").quantile(0.5, "lower")
    )
    if count := table["outlier"].sum():
        remark(
            f"At {count:,} of {table.height:,} tokens the activation is over {OUTLYING} times its usual length, as a "
            "text's first often is. Their scores say little, and are not coloured."
        )
    own = [pl.Series("score", scores, pl.Float64), *[pl.Series("flagged", flags, pl.Boolean)] * bool(flags)]
    return table.drop("norm"), pl.DataFrame(own)


def _columns(fitted: FittedProbe, values: np.ndarray, toward: Any) -> dict[str, Any]:
    """For classes: a logistic probe's probability of one, or another's lead for it over the best of the rest."""
    scores = fitted(values.astype(float))
    if not fitted.classes:
        return {"score": scores}
    own = fitted.classes.index(toward)
    if fitted.kind == "logistic":
        score = softmax(scores, axis=1)[:, own]
    else:
        score = scores[:, own] - np.delete(scores, own, axis=1).max(1)
    return {"score": score, "predicted": [as_text(fitted.classes[each]) for each in scores.argmax(1)]}
