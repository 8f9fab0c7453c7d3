"""Steering while the model generates."""

import itertools
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import polars as pl

from ...analyze.common.result import Computed
from ...analyze.common.samples import choose_samples, find_examples
from ...schemas.edits import Edit
from ...schemas.sampling import Sampling
from ...schemas.sites import Site, format_numbers, parse_names
from ...store.runs import Run
from ...system.errors import InputError, require_at_least, require_choice
from ...system.inputs import remark
from ..common.cases import draw, load_cases, matching_ids
from ..common.experiment import OpenEditor, obtain_with_model
from ..common.new_prompts import NewPrompts, Text, read_texts
from ..common.sample_edits import random_directions
from .aim import Aim, parse_strengths
from .options import SAMPLE, SteerOptions
from .streams import Streams
from .texts_result import SteerTextResult, repeated_share, summarise

if TYPE_CHECKING:
    from ...extract.engine.editor import Editor

MAX_NEW_TOKENS = 40


class Setting(NamedTuple):
    edit: str
    """none, steered or random."""
    strength: float | None
    direction: int
    """0 but for the random ones."""
    values: dict[Site, np.ndarray]


def steer_texts(run: Run, aim: Aim, options: SteerOptions) -> SteerTextResult:
    run.tokenizer  # noqa: B018 - a toy run has none, and says so
    count = MAX_NEW_TOKENS if options.max_new_tokens is None else options.max_new_tokens
    sampling = Sampling.of(count, options.temperature, options.top_p, options.samples, options.seed)
    require_at_least(1, batch_size=options.batch_size)
    on, dtype, at = options.on or "both", options.dtype or "float32", parse_names(options.at)
    require_choice("--on", on, ("prompt", "generated", "both"))
    require_choice("dtype for this run", dtype, dict.fromkeys(["float32", run.manifest.settings.dtype]))
    if on == "generated" and at != ["all"]:
        raise InputError("--at chooses tokens of the prompt, so it cannot go with --on generated.")
    strengths = [None] if aim.ablate else [each for each in parse_strengths(options.strengths) if each]
    params = aim.params | sampling.model_dump() | {"on": on, "dtype": dtype, "at": ",".join(at)}
    params |= {"ablate": options.ablate, "controls": options.controls}
    params["layers"] = format_numbers(site.layer for site in aim.sites)
    if not aim.ablate:
        params["strengths"] = ",".join(f"{each:g}" for each in strengths) or "0"
    prompts = _prompts(run, options, params)
    reference = _reference(run, aim, at, sampling.seed)
    places = ([] if on == "generated" else ["prompt" if at == ["all"] else each for each in at]) + (
        [] if on == "prompt" else ["generated"]
    )

    def compute(open_editor: OpenEditor) -> Computed:
        with open_editor(wide=dtype == "float32") as editor:
            texts = prompts.encode(editor, count) if isinstance(prompts, NewPrompts) else prompts
            settings, norms = _settings(editor, aim, reference, strengths, options)
            table = _write(editor, texts, settings, places, aim, sampling, options.batch_size)
            _note_the_model(editor)
        tables = {"steered_texts": table, "steered_results": summarise(table)}
        return Computed(tables, norms)

    chosen = [prompts.digest if isinstance(prompts, NewPrompts) else [each.id for each in prompts]]
    chosen += [aim.digests(run.width), strengths]
    reads = list(filter(run.has, aim.sites))
    return obtain_with_model(SteerTextResult, run, options, compute, params, chosen, reads)


def _prompts(run: Run, options: SteerOptions, params: dict[str, Any]) -> NewPrompts | list[Text]:
    """New text, or else the run's own. What chose them goes into `params`."""
    framing = options.chat, options.chat_kwargs, options.system
    if options.prompt is None and options.prompts is None:
        if any(each is not None for each in (*framing, options.text_column, options.encoding)):
            raise InputError(
                "--chat, --system, --text-column and --encoding are for new text: give --prompt or --prompts."
            )
        if options.example is None:
            ids = draw(matching_ids(run, options.where), options.sample, options.seed)
            params |= {"where": options.where, "sample": options.sample}
        else:
            ids = find_examples(run, options.example, None)
            ids = list({each // run.samples_per_prompt: each for each in ids}.values())
            params["example"] = format_numbers(ids)
        return list(map(Text.of, load_cases(run, ids)))
    if options.example is not None or options.where is not None or options.sample != SAMPLE:
        raise InputError(
            "--example, --where and --sample choose among the run's prompts, and not among new ones."
        )
    task = read_texts(options.prompt, options.prompts, options.text_column, options.encoding)
    prompts = NewPrompts(run, task, *framing)
    params |= prompts.params(options.prompt)
    return prompts


def _reference(run: Run, aim: Aim, at: list[str], seed: int) -> pl.DataFrame:
    """The samples on which a label's direction, and the shape of random ones, are measured."""
    kept = run.manifest.settings.at
    if at == ["all"] or ("all" not in kept and not set(at) <= set(kept)):
        at = ["last"] if {"all", "last"} & set(kept) else kept[:1]
        at = (
            parse_names(aim.probe.params["at"])
            if aim.probe and aim.probe.saved[0].record.run_id == run.id
            else at
        )
    elif not set(at) <= set(run.marks["mark"]):
        at = ["last"]
    if at == ["mean"] and not all(map(run.has, aim.sites)):
        index = run.marks.filter(mark="last").join(run.examples, on="example_id", maintain_order="left")
    else:
        index = choose_samples(run, at, None, [])
    if aim.label:
        require_choice("label", aim.label, index.columns)
        remark(
            f"The direction of {aim.label} is measured at {index['mark'][0] if len(at) == 1 else ','.join(at)}."
        )
    return index if all(map(run.has, aim.sites)) else Streams(run).fewer(index, seed)


def _settings(
    editor: "Editor",
    aim: Aim,
    reference: pl.DataFrame,
    strengths: list[Any],
    options: SteerOptions,
) -> tuple[list[Setting], dict[str, Any]]:
    """No edit; and for each strength, the direction and then random ones of its length at each layer."""
    streams = Streams(editor.run)
    streams.read(editor, aim.sites, reference)
    vectors, stream_norms = {}, []
    for site in aim.sites:
        vector = aim.vector(streams, site, reference)
        null = random_directions(streams.values, site, reference, options.controls or 0, options.seed)
        vectors[site] = np.vstack([vector, _apart(null, vector)])
        lengths = [np.linalg.norm(each, axis=1) for each in streams.blocks(site, reference)]
        stream_norms.append(float(np.concatenate(lengths).mean()))
    settings = [Setting("none", None if aim.ablate else 0.0, 0, {})]
    for strength, number in itertools.product(strengths, range((options.controls or 0) + 1)):
        values = {site: each[number] * (strength or 1) for site, each in vectors.items()}
        settings.append(Setting("random" if number else "steered", strength, number, values))
    return settings, {
        "norms": [float(np.linalg.norm(each[0])) for each in vectors.values()],
        "stream_norms": stream_norms,
    }


def _apart(null: np.ndarray, vector: np.ndarray) -> np.ndarray:
    """As long as the vector, and at right angles to it. Contrast pairs vary most along it, so draws would too."""
    if not (length := np.linalg.norm(vector)):
        raise InputError("The direction is zero at a chosen layer. Choose a later one.")
    rest = null - np.outer(null @ vector, vector) / length**2
    return rest * length / np.linalg.norm(rest, axis=1, keepdims=True)


def _write(
    editor: "Editor",
    texts: list[Text],
    settings: list[Setting],
    places: list[str],
    aim: Aim,
    sampling: Sampling,
    batch_size: int | None,
) -> pl.DataFrame:
    """Every setting of a prompt's sample has the same seed, so that texts differ only by the edit."""
    from ...extract.engine.generation import Request, perplexities
    from ..common.writing import write

    model, context = editor.run.manifest.model, editor.loaded.limits.context
    operation, requests, lines = "project" if aim.ablate else "add", [], []
    for text, seeds in zip(texts, sampling.seeds(each.tokens for each in texts), strict=True):
        if context and len(text.tokens) >= context:
            raise InputError(
                f"Example {text.id} fills the model's context of {context:,} tokens, so none can follow."
            )
        marks = {name: own for name, own in text.marks.items() if name not in ("prompt", "generated")}
        for (sample, seed), setting in itertools.product(enumerate(seeds), settings):
            edits = [
                part
                for site, values in setting.values.items()
                for part in Edit(
                    site=site.name, layer=site.layer, at=places, operation=operation, values=values
                ).while_generating(marks, len(text.tokens), model.n_layers, model.width)
            ]
            requests.append(Request(text.tokens, seed, edits))
            lines.append((text.id, text.prompt, sample, setting.strength, setting.edit, setting.direction))
    written = write(editor, requests, sampling, batch_size)
    schema = {"prompt_id": pl.Int64, "prompt": pl.String, "sample": pl.Int64, "strength": pl.Float64}
    table = pl.DataFrame(lines, schema | {"edit": pl.String, "direction": pl.Int64}, orient="row")
    tokens = [each.tokens for each in written]
    table = table.with_columns(
        text=pl.Series([each.text for each in written]),
        perplexity=pl.Series(
            perplexities(editor.engine, editor.batcher, [each.tokens for each in requests], tokens)
        ),
        repeated=pl.Series(list(map(repeated_share, tokens))),
        n_tokens=pl.Series(list(map(len, tokens))),
        stopped=pl.Series([each.stopped for each in written]),
        token_ids=pl.Series(tokens),
    )
    return table.sort("prompt_id", "sample", "strength", maintain_order=True)


def _note_the_model(editor: "Editor") -> None:
    adapter = editor.engine.adapter
    config = getattr(adapter.model, "generation_config", None)
    if (getattr(config, "repetition_penalty", None) or 1) != 1 or getattr(
        config, "no_repeat_ngram_size", None
    ):
        remark("The model's own generate would also penalise repetition. That is not done here.")
    if editor.converts_weights:
        remark("The weights were converted to float32 for each token. The run's own --dtype is much faster.")
