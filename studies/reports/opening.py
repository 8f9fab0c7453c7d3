"""What a reader needs before the conclusions: the task, an example, the labels, and how the counts relate."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

import polars as pl

from ...analyze.common.sentences import last_words
from ...schemas.sites import parse_names
from ...schemas.tables import PREFERENCE, RESERVED
from ...store import Run
from ...store.answers import answer_label, wrong_label
from ...store.introductions import description
from ...store.outdated import Outdated
from ...store.runs import KEY
from ...tasks.registry import TASKS
from ..evidence_test.marks import CHANGES
from .page import Page
from .questions import Question

MOST_NAMES, MOST_VALUES, LONGEST_PROMPT = 10, 4, 600
LABEL_OPTIONS = ("target", "against", "across", "color", "by", "group", "direction", "corrupted", "pairs")
TERMS = {
    "token, example, sample": "A token is a word or a piece of one. An example is a prompt. A sample is one token of "
    "it, which is the last unless another is named.",
    "layer, activation": "The model works in layers, counted from 0. At each layer it holds a vector of numbers for "
    "each token: the activation. resid_mid is that vector after the layer's attention, and resid_post after its MLP.",
    "head, MLP": "The parts of a layer. A head moves information between tokens, and 9.6 is head 6 of layer 9.",
    "logit": "The model's score for a next token. A lead of 1 makes one token 2.7 times as likely as another.",
    "probe": "A simple classifier or regression that is fitted to read a label from the activations. It shows that "
    "the label is there, and not that the model uses it.",
    "the inputs alone": "The same probe, given the prompt's tokens and none of the model's layers.",
    "held out": "Not used to fit or to choose what is being scored.",
    "balanced accuracy, R²": "The share that is right, with each class counting equally; and for a number, the share "
    "of its variance that is predicted. 1 is perfect.",
    "edit": "A change to an activation while the model runs. Random edits of the same size show what any such change "
    "would do.",
    "difference of means": "The mean activation of the examples with the label's new value, less that of those with "
    "its old one. The model can work the old value out again from the prompt, so it may be added twice or four times.",
    "across questions": "The strongest kind of use: the same edit gives different prompts different new answers.",
    "not shown": "The test was not passed. That is no proof of the opposite.",
    "edge; circuit": "One head's or MLP's output, as a later one reads it; a set of such edges.",
    "faithfulness": "How much of what the model does is left when only a circuit works: 1 is all, and 0 is none.",
    "KL divergence": "How far one set of next-token probabilities is from another. 0 means that they are the same.",
    "feature": "One of many directions into which a sparse autoencoder splits an activation. Few fire on any token.",
    "AUROC": "The chance that a sample with the label scores higher than one without. 0.5 is chance, and 1 is perfect.",
    "CKA": "How alike two layers' arrangements of the same samples are, from 0 to 1.",
    "95% interval": "The range in which the figure would likely lie on many more prompts of the same kind.",
    "p": "How often a control, such as shuffled labels or a random edit, does as well. At most 0.05 passes.",
}


def opening(page: Page, runs: Sequence[Run], questions: dict[str, list[Question]]) -> None:
    """Runs of the same examples share one account of them."""
    page.heading("The task")
    tasks: dict[Any, list[Run]] = {}
    for run in runs:
        tasks.setdefault((description(run), run.manifest.settings.examples), []).append(run)
    for first, *others in tasks.values():
        names = _names(first, [each for run in (first, *others) for each in questions[run.name]])
        page.text(description(first) or f"The run {first.name} has no description of its task.", "task")
        _example(page, first, names)
        for run in (first, *others):
            page.subheading("How the counts relate" + f", in {run.name}" * (len(runs) > 1))
            page.items([*_counts(run, names), *_counts_of_results(questions[run.name])])


def terms(page: Page) -> None:
    with page.folded("Terms", anchor="terms"):
        page.rows(("Term", "Meaning"), TERMS.items())


def _names(run: Run, questions: Sequence[Question]) -> list[str]:
    """Those that the results speak of, which may be labels or marks; with no results, the first labels."""
    named = []
    for result in (each.lead for each in questions):
        named += [result.params.get(option) for option in LABEL_OPTIONS]
        if result.finding and not result.outdated:
            named += re.findall("`([^`]+)`", result.finding.brief + result.finding.caveat)
    named = [each for each in named if isinstance(each, str)] or run.examples.columns
    ours = {*RESERVED, *PREFERENCE}
    return [name for name in dict.fromkeys([*named, wrong_label(run)]) if name and name not in ours]


def _example(page: Page, run: Run, names: list[str]) -> None:
    examples, task = run.examples, TASKS.get(run.manifest.task.name)
    labels = [name for name in names if name in examples.columns][:MOST_NAMES]
    usual = pl.col("correct").eq_missing(
        pl.col("correct").mean() >= 0.5
    )  # so that it is neither flattering nor rare
    fit = pl.sum_horizontal(usual, 2 * pl.col(labels).is_not_null())
    fitting = examples.filter(fit == fit.max())
    example = fitting.row(fitting.height // 2, named=True)  # a task's first is often its most trivial
    if example["prompt"]:
        page.example(last_words(example["prompt"], LONGEST_PROMPT), answers_of(run, example))
    tokens = run.lines_of("tokens", [example["example_id"]])
    marks = run.marks.filter(example_id=example["example_id"]).join(tokens.select(*KEY, "token"), on=KEY)
    meanings = dict(task.meanings) if task else {}
    places = {"last": "the last token of the prompt"} | CHANGES | (dict(task.places) if task else {})
    rows = [(name, meanings.get(name, ""), _text(example[name]), _values(examples[name])) for name in labels]
    rows += [
        (
            name,
            meanings.get(name, ""),
            ", ".join(map(_text, marks[name].drop_nulls()[:6])),
            _values(run.marks[name]),
        )
        for name in names
        if name in run.marks.columns
    ]
    rows += [
        (
            f"at {name}",
            places.get(name, "a marked token"),
            ", ".join(
                each.strip() or "(white space)" for each in marks.filter(mark=name)["token"].drop_nulls()[:6]
            ),
            "",
        )
        for name in dict.fromkeys(part for each in names for part in parse_names(each))
        if name in CHANGES or name in run.mark_names
    ][:MOST_NAMES]
    if rows:
        header = ("Label or token", "Meaning", "In this example", "Its values")
        kept = [place for place in range(len(header)) if any(row[place] for row in rows)]
        page.rows([header[place] for place in kept], ([row[place] for place in kept] for row in rows))


def answers_of(run: Run, example: dict[str, Any]) -> dict[str, str]:
    """The right answer and the model's, as far as the run has them and they are not outdated."""
    label, said = answer_label(run), {}
    if label and example[label] is not None:
        said["Right answer"] = _answers(run, example[run.answers.whole(label)])
    if Outdated(run, run.additions).reason:
        return said
    if example["prediction"] is not None:
        judged = {True: " (right)", False: " (not the right answer)", None: ""}[example["correct"]]
        said["The model says"] = (_text(example["prediction"]).strip(" ") or "nothing") + judged
    if (wrong := wrong_label(run)) and example.get("preferred") is not None and wrong in example:
        said["Wrong answer"] = _answers(run, example[wrong])
        said["Of the two, it prefers"] = "the right one" if example["preferred"] else "the wrong one"
    return said


def _answers(run: Run, value: Any) -> str:
    return _text(" or ".join(each.strip() for each in run.answers.texts(value)))


def _text(value: Any) -> str:
    text = "" if value is None else f"{value:.4g}" if isinstance(value, float) else str(value)
    return text if len(text) <= 80 else text[:80] + "…"


def _values(column: pl.Series) -> str:
    if (count := (column := column.drop_nulls()).n_unique()) <= MOST_VALUES:
        counts = column.alias("value").value_counts().sort("value")
        return ", ".join(f"{_text(value)} ({times:,})" for value, times in counts.rows())
    span = f", from {_text(column.min())} to {_text(column.max())}" if column.dtype.is_numeric() else ""
    return f"{count:,} different ones{span}"


def _counts(run: Run, names: list[str]) -> Iterator[str]:
    model, examples = run.manifest.model, run.examples
    yield f"{examples.height:,} examples were run through {model.name}, which has {model.n_layers} layers."
    judged, compared = (
        examples.get_column(name, default=pl.Series()).drop_nulls() for name in ("correct", "preferred")
    )
    if len(judged) and not Outdated(run, run.additions).reason:
        some = f"{len(judged):,} of them have" if len(judged) < examples.height else "Each has"
        text = f"{some} a right answer, and the model gives it in {judged.sum():,} ({judged.sum() / len(judged):.0%})."
        if len(compared) and (wrong := wrong_label(run)):  # a copy may have been published without it
            text += f" It finds it likelier than `{wrong}` in {compared.sum():,} of {len(compared):,}."
        yield text
    partial = [name for name in names if name in examples.columns and examples[name].has_nulls()]
    for count in dict.fromkeys(examples[name].count() for name in partial):
        labels = ", ".join(f"`{name}`" for name in partial if examples[name].count() == count)
        yield f"{count:,} have a value of {labels}. A result about such a label leaves the others out."


def _counts_of_results(questions: Sequence[Question]) -> list[str]:
    leading = [each for each in questions if each.finding][:5]
    return [f"{each.subject}. {counts}" for each in leading if (counts := each.lead.counts())]
