"""`rescore`: renew a run's answers. Its activations stay as they are."""

from typing import Annotated, Any

import numpy as np
import polars as pl

from ..schemas import options as o
from ..schemas.options import Flag
from ..schemas.spelling import JOINS, AnswerRules, Speller
from ..schemas.tables import PREFERENCE
from ..schemas.turns import Turn
from ..schemas.vocabulary import pieces_at, spell_out
from ..store.answers import answer_rules
from ..store.disk.layout import locked
from ..store.disk.results import writing_results
from ..store.labels.api import current_results, note_on_withdrawn
from ..store.labels.saving import Saver
from ..store.runs import Run
from ..system.errors import InputError, listed, require_choice
from ..system.terminal import caution, hushed, progress, say
from ..tasks.marking import compile_pattern
from ..tasks.registry import task_class
from ..tasks.replies import ANSWER, read_answer

PLACES = {"example_id": pl.Int64, "mark": pl.String, "position": pl.Int64}


def rescore(
    run: Run,
    *,
    join: o.Join = None,
    against: Annotated[
        str | None, Flag("The label with a wrong answer, to see which of the two the model prefers.", "LABEL")
    ] = None,
    model: o.MovedModel = None,
    device: o.Device = None,
    trust_remote_code: o.Trust = False,
) -> pl.DataFrame:
    """Ask the run's model for its answers again, and return each column's mean before and after.

    Generated texts are read again as they are, with no model. The scores are saved like labels, beside the run.
    """
    from .engine.answering import accuracy

    if not isinstance(run, Run):
        raise InputError(f"This takes a run, not {type(run).__name__}: open_store(path).run()")
    require_choice("--join", join or "none", JOINS)
    run.tokenizer  # noqa: B018 - a toy run has none, and says so
    with hushed():
        run.refresh()
        before, known, notes = run.examples, answer_rules(run), list[str]()
    task, places = run.manifest.task, None
    rules = AnswerRules(join=join or (known and known.join), turn=known.turn if known else Turn())
    if task.generation and against:
        raise InputError(
            "--against scores two answers right after the prompt, and this run has generated text."
        )
    if task.generation:
        scores, places = _read_again(run, rules)
    else:
        rules.against = _against(run, against, known and known.against)
        scores, rules = _ask_again(run, rules, bool(known), notes, model, device, trust_remote_code)
    scores, store = before.select("example_id").hstack(scores), run.store
    changes, earlier = _changes(before, scores), current_results(store)
    if changes["changed"].sum() or rules != known:
        with writing_results(store.results), locked(store.results, "label"):
            run.require_current()
            Saver(run, notes).renew(scores, places, rules, {"join": rules.join, "against": rules.against})
    run.forget_labels()
    notes += store.added_to(run).notes()
    store.refresh_catalog()
    old = [
        line["analysis_id"]
        for line in store.contents().lines["analyses"]
        if line["outdated"] and line["run"] == run.name
    ]
    notes = notes + [f"These results are outdated, and their commands renew them: {listed(old)}."] * bool(old)
    for note in notes + note_on_withdrawn(earlier - current_results(store)):
        caution(note)
    say(f"{run.name} is rescored{accuracy(scores, rules.against)}.")
    return changes


def _against(run: Run, given: str | None, before: str | None) -> str | None:
    """It must be the run's own label. One that was added could change, and leave `preferred` behind."""
    own = [name for name in run.own_columns("examples")[1:] if name not in run.additions.digests]
    taken = set() if before else set(PREFERENCE) & set(map(str.lower, run.columns("examples")))
    if not given:
        usual = task_class(run.manifest.task.name).against_label(run.manifest.task.options)
        return before or (usual if usual in own and not taken else None)
    require_choice("label that the run was extracted with", given, own)
    if not run.answers.right:
        raise InputError(
            "--against sets a wrong answer against the right one, and this run has no right one."
        )
    if taken:
        raise InputError(f"The run has a label called {min(taken)}, and --against needs that name.")
    return given


def _ask_again(
    run: Run,
    rules: AnswerRules,
    has_turn: bool,
    notes: list[str],
    model: Any,
    device: str | None,
    trusted: bool,
) -> tuple[pl.DataFrame, AnswerRules]:
    from .engine.answering import AnswerReader, answer_batch, answer_notes, answer_table, sizes_with
    from .engine.editor import Editor

    labels, lines = run.answers, run.examples.to_dicts()
    tokens = [np.array(each, np.int32) for each in _tokens(run.tokens)]
    with Editor(run, model=model, device=device, trust_remote_code=trusted, wide=False) as editor:
        rules.turn = rules.turn if has_turn else editor.turn()
        editor.speller = speller = Speller(run.tokenizer, rules)
        limits, texts, asked = editor.loaded.limits, [], []
        truncated = any(note.startswith("Truncated ") for note in run.manifest.task.notes)
        for line, own in zip(lines, tokens, strict=True):
            cut = truncated and len(own) == limits.context and line["correct"] is None
            right = (
                [] if cut else labels.texts(line.get(labels.right or ""))
            )  # it belonged to the whole prompt
            texts.append((right, labels.wrong(line.get(rules.against or ""), right), list(labels.choices)))
            asked.append((own, line["prompt"], sum(texts[-1], [])))
        notes += editor.settle_joins(asked)
        questions = [
            speller.question(line["prompt"], *each, room=(limits.context or np.inf) - len(own) + 1)
            for own, line, each in zip(tokens, lines, texts, strict=True)
        ]
        for line, question in zip(lines, questions, strict=True):
            if not all(question.scored[2:]):
                raise InputError(
                    f"A choice of example {line['example_id']} cannot be scored, since "
                    f"{speller.why_empty(line['prompt'])}."
                )
        reader = AnswerReader(run.tokenizer, task_class(run.manifest.task.name), rules.turn)
        with progress(f"Rescoring {run.name}", len(lines)) as advance, editor.engine.hooks.attached():

            def compute(span: slice, packed: bool) -> list[Any]:
                found = answer_batch(editor.engine, limits, reader, tokens[span], questions[span], packed)
                advance(len(found))
                return found

            found = editor.batcher.run(sizes_with(tokens, [each.scored for each in questions]), compute)
    scores = answer_table(found, bool(rules.against))
    notes += answer_notes(scores, rules.turn)
    return scores, speller.rules


def _read_again(run: Run, rules: AnswerRules) -> tuple[pl.DataFrame, pl.DataFrame | None]:
    """With the places of the mark `answer`, if a pattern finds it."""
    from .engine.answering import answer_table

    text, judge = run.manifest.options.get("answer_pattern"), task_class(run.manifest.task.name).judge
    pattern, scores, places = text and compile_pattern(text, "the answer"), [], []
    firsts = run.marks.filter(mark="first_generated")["position"]
    for line, new, first in zip(
        run.examples.to_dicts(), _tokens(run.tokens.filter("generated")), firsts, strict=True
    ):
        pieces = spell_out(run.tokenizer, new[:-1] if (ended := line["stopped"] == "end") else new)
        parts = rules.turn.parts(reply := "".join(pieces), rules.turn.is_thinking(line["prompt"]))
        right = run.answers.texts(line.get(run.answers.right or ""))
        *score, span = read_answer(judge, pattern, right, reply, parts, ended)
        scores.append(score)
        places += [(line["example_id"], ANSWER, first + pieces_at(pieces, span)[-1])] if span else []
    return answer_table(scores, False), pl.DataFrame(places, PLACES, orient="row") if pattern else None


def _tokens(table: pl.DataFrame) -> list[list[int]]:
    return table.group_by("example_id", maintain_order=True).agg("token_id")["token_id"].to_list()


def _changes(before: pl.DataFrame, after: pl.DataFrame) -> pl.DataFrame:
    lines = []
    for new in after.get_columns()[1:]:
        old = before.get_column(new.name, default=pl.repeat(None, len(new), dtype=new.dtype, eager=True))
        same = (
            old.is_close(new, abs_tol=1e-3).fill_null(False) | old.eq_missing(new)
            if new.dtype.is_float()
            else old.eq_missing(new)
        )
        means = [None if new.dtype == pl.String else each.mean() for each in (old, new)]
        lines.append((new.name, int((~same).sum()), *means))
    schema = {"column": pl.String, "changed": pl.Int64, "mean_before": pl.Float64, "mean_after": pl.Float64}
    return pl.DataFrame(lines, schema, orient="row")
