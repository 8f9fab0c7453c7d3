"""`direction`: the mean difference between the two sides of contrast pairs, at each layer."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Any

import numpy as np
import polars as pl

from ...analyze.common.asking import analysis
from ...analyze.common.classes import class_toward
from ...analyze.common.result import Computed, fingerprint
from ...analyze.common.samples import (
    choose_samples,
    codes,
    distinct_rows,
    drop_missing,
    link,
    row_keys,
    site_table,
)
from ...schemas import options as o
from ...schemas.options import Flag
from ...schemas.sites import SITES, Site, choose_layers, format_numbers, parse_names, require_site
from ...store.runs import Run
from ...system.errors import InputError, listed, require_choice
from ...tasks.prompts import Prompts
from ...tasks.readers.sheets import NoTextColumn
from ..common.experiment import ModelOptions, obtain_with_model
from ..common.new_prompts import NewPrompts
from .agreement import agreement
from .questions import Replies
from .result import DirectionResult, export_format

if TYPE_CHECKING:
    from ..common.experiment import OpenEditor

OF_A_FILE = ("positive", "negative", "chat", "chat_kwargs", "system", "encoding", "question")
OF_A_LABEL = ("target", "value", "group", "where")


class DirectionOptions(ModelOptions):
    prompts: Annotated[Any, Flag("A file with a pair of texts on each line.", "FILE")] = None
    positive: Annotated[str, Flag("Its column to move toward.", "COLUMN")] = "positive"
    negative: Annotated[str, Flag("Its column to move away from.", "COLUMN")] = "negative"
    target: Annotated[str | None, Flag("Or a label that parts the run's own examples.", "LABEL")] = None
    value: Annotated[Any, Flag("The class to move toward. Default: the last of two.")] = None
    group: Annotated[str | None, Flag("The label that the examples of a pair share.", "LABEL")] = None
    where: o.Where = None
    at: o.At = "last"
    site: o.OneSite = "resid_post"
    layers: o.Layers = None
    chat: o.NewChat = None
    chat_kwargs: o.ChatKwargs = None
    system: o.System = None
    out: Annotated[
        o.Location | None, Flag("Also write a .safetensors or .npy file.", "FILE", saved=False)
    ] = None
    encoding: o.Encoding = None
    question: Annotated[
        str | None,
        Flag(
            "Its column that the two texts are replies to. Default: question, if they lack it.",
            "COLUMN",
        ),
    ] = None


@analysis(DirectionOptions)
def direction(run: Run, options: DirectionOptions) -> DirectionResult:
    """Measure a direction to steer with. Pairs in `prompts` go through the run's model; a `target` needs none.

    From Python, `prompts` can be a list of (positive, negative). docs/reference/steering.md describes each option.
    """
    params = options.saved("prompts", *(OF_A_FILE if options.prompts is None else OF_A_LABEL))
    require_site(options.site, SITES)
    if (options.prompts is None) == (options.target is None):
        raise InputError("Give a file of pairs with --prompts, or a label of the run with --target.")
    if options.prompts is not None and any(
        each is not None for each in (options.value, options.group, options.where)
    ):
        raise InputError("--value, --group and --where go with --target.")
    if options.prompts is None and any(
        each is not None
        for each in (options.chat, options.chat_kwargs, options.system, options.encoding, options.question)
    ):
        raise InputError("--chat, --chat-kwargs, --system, --encoding and --question go with --prompts.")
    every = range(run.manifest.model.n_layers)
    chosen = (
        run.choose_layers(options.layers) if options.prompts is None else choose_layers(options.layers, every)
    )
    sites = [Site(options.site, layer) for layer in chosen]
    params |= {"layers": format_numbers(chosen), "target": options.target}
    if options.out is not None:
        export_format(options.out, len(sites))
    if options.prompts is None:
        result = _of_a_label(
            run, sites, params | {"value": None if options.value is None else str(options.value)}, options
        )
    else:
        result = _of_pairs(run, sites, params, options)
    if options.out is not None:
        result.export(options.out)
    return result


def _of_a_label(
    run: Run, sites: list[Site], params: dict[str, Any], options: DirectionOptions
) -> DirectionResult:
    """A group's difference is the mean of its samples of the class, less that of its others."""
    target, group, notes = str(options.target), options.group, list[str]()
    index = drop_missing(
        choose_samples(run, options.at, options.where, [target, group]), [target, group], notes
    )
    toward = class_toward(index[target].unique().sort().to_list(), target, params["value"])
    has = (index[target] == toward).to_numpy()
    groups = codes(index[group]) if group else np.zeros(index.height, int)
    sizes = np.array([np.bincount(groups, side) for side in (~has, has)])
    if not (whole := sizes.min(0) > 0).any():
        raise InputError(f"No value of {group} has examples both with and without {target} = {toward}.")
    if not whole.all():
        notes.append(
            f"Left out {(~whole).sum():,} of {len(whole):,} values of {group}, which have only one side."
        )
    weights = np.where(has, 1, -1) / sizes[has.astype(int), groups]

    def compute() -> Computed:
        differences, norms = [], []
        for site in sites:
            own, total = np.zeros((len(whole), run.width)), 0.0
            for lines, values in run.stream(site, index):
                np.add.at(own, groups[lines], values * weights[lines, None])
                total += np.linalg.norm(values, axis=1).sum(dtype=float)
            differences.append(own[whole])
            norms.append(total / index.height)
        related = link([groups, row_keys(run, index)])[np.unique(groups, return_index=True)[1]][whole]
        return _findings(run, sites, differences, norms, f"{target} = {toward}", related, options.seed, notes)

    chosen = fingerprint(index, "example_id", "position")
    return DirectionResult.obtain(run, params, chosen, compute, options.recompute, sites).announce()


def _of_pairs(
    run: Run, sites: list[Site], params: dict[str, Any], options: DirectionOptions
) -> DirectionResult:
    columns, (at, *more) = [options.positive, options.negative], parse_names(options.at) or [""]
    prompts = options.prompts
    if columns[0] == columns[1]:
        raise InputError("--positive and --negative need two different columns.")
    if isinstance(prompts, Sequence) and prompts and all(isinstance(each, tuple | list) for each in prompts):
        if set(map(len, prompts)) != {2}:
            raise InputError("Each pair must be two texts: (positive, negative).")
        prompts = [dict(zip(columns, each, strict=True)) for each in prompts]
    framing = options.chat, options.chat_kwargs, options.system
    try:
        tasks = [Prompts(prompts=prompts, text_column=name, encoding=options.encoding) for name in columns]
    except NoTextColumn as error:
        raise InputError(
            f"The pairs need the columns {' and '.join(columns)}, and the first row has: {error.first}. Name others "
            "with --positive and --negative."
        ) from None
    records, notes = tasks[0].records, []
    if (question := options.question) is None and (question := _unused_question(tasks)):
        params["question"] = question
        notes.append(f"Each side is taken as the reply to {question}. For whole texts, give --question ''.")
    if question:
        chat = run.manifest.task.options.get("chat") if options.chat is None else options.chat
        source = {"prompts": prompts, "text_column": question, "encoding": options.encoding}
        tasks = [Replies(chat, name, **source) for name in columns]
    sides = [NewPrompts(run, task, *framing) for task in tasks]
    valid = ["last", "mean"] + ["content_end"] * sides[0].frame.chat
    require_choice("--at for new text", options.at if more else at, valid)
    params["prompts"] = sides[0].params(None)["prompts"]

    def compute(open_editor: "OpenEditor") -> Computed:
        with open_editor() as editor:
            texts = [text for side in sides for text in side.encode(editor)]
            places = [text.content if at == "mean" else text.marks[at] for text in texts]
            found = editor.read_at([text.tokens for text in texts], places, sites)
        values = [np.concatenate([each[site] for each in found]).astype(float) for site in sites]
        norms = [float(np.linalg.norm(each, axis=1).mean()) for each in values]
        differences = [np.subtract(*np.split(each, 2)) for each in values]
        same = np.split(distinct_rows([text.tokens for text in texts])[1], 2)
        if (same[0] == same[1]).all():
            raise InputError("In every pair the two texts are the same, so they give no direction.")
        if sorted(same[0]) == sorted(same[1]):
            raise InputError(
                "The two sides hold the same texts in another order, so their differences cancel. If they are "
                "replies, name the column that they reply to with --question."
            )
        return _findings(run, sites, differences, norms, columns[0], _sharing(*same), options.seed, notes)

    if not question and (
        others := [name for name in records.frame.columns if name not in map(records.column, columns)]
    ):
        notes.append(
            f"Each side is taken as a whole text, and these columns are not used: {listed(others)}. If the sides "
            "are replies to one of them, name it with --question."
        )
    chosen = [side.digest for side in sides]
    return obtain_with_model(DirectionResult, run, options, compute, params, chosen)


def _unused_question(sides: list[Prompts]) -> str | None:
    """A column of that name, unless the sides are whole texts that hold it already."""
    records, texts = sides[0].records, [str(side.wording.text) for side in sides]
    for name in records.find("question"):
        asked, *replies = (str(records.cell(0, each)).strip() for each in (name, *texts))
        if (
            name not in texts
            and not any(side.wording.of_messages for side in sides)
            and asked not in replies[0]
        ):
            return name
    return None


def _sharing(positives: np.ndarray, negatives: np.ndarray) -> np.ndarray:
    """Numbers the sets of pairs that are joined by a text."""
    pairs = np.tile(np.arange(len(positives)), 2)
    return link([pairs, np.append(positives, negatives)])[: len(positives)]


def _findings(
    run: Run,
    sites: list[Site],
    differences: list[np.ndarray],
    norms: list[float],
    toward: str,
    related: np.ndarray,
    seed: int,
    notes: list[str],
) -> Computed:
    vectors = {
        str(site): each.mean(0).astype(np.float32) for site, each in zip(sites, differences, strict=True)
    }
    floats: dict[str, Any] = dict.fromkeys(("cosine", "held_out", "p_value"), pl.Float64)
    table = site_table(sites).with_columns(
        norm=np.linalg.norm(list(vectors.values()), axis=1).astype(float), stream_norm=pl.Series(norms)
    )
    # Pairs that share a text would agree through it, so each set of them is tested as one.
    order, (_, sizes) = np.argsort(related, kind="stable"), np.unique(related, return_counts=True)
    if len(sizes) < len(related):
        notes.append(
            f"Pairs that share a text are tested as one, which leaves {len(sizes):,} of {len(related):,}."
        )
    sums = [np.add.reduceat(each[order], np.cumsum(sizes) - sizes) for each in differences]
    table = table.hstack(pl.DataFrame(agreement(sums, seed), floats))
    summary = {"toward": toward, "pairs": len(sizes), "model": run.manifest.model.name}
    return Computed({"direction_results": table}, summary, notes, vectors)
