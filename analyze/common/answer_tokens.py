"""The tokens that a label stands for at each sample, with no model."""

from collections.abc import Sequence

import numpy as np
import polars as pl
from scipy.special import log_softmax

from ...schemas.sites import Site
from ...schemas.spelling import Answer, AnswerRules, Speller
from ...schemas.vocabulary import decode_after
from ...store.answers import answer_rules
from ...store.runs import KEY, Run
from ...system.errors import InputError

CONTEXT = 16


def known_ids(run: Run, index: pl.DataFrame, label: str) -> list[int | None] | None:
    """If a label is the text of each sample's own token or of the next, those tokens. Text could not give them back."""
    if index[label].dtype != pl.String or label in run.columns("examples") or index["position"].null_count():
        return None
    tokens = run.lines_of("tokens", index["example_id"].unique()).select(*KEY, "token", "token_id")
    for ahead in (1, 0):
        keys = index.select("example_id", pl.col("position") + ahead)
        found = keys.join(tokens, on=KEY, how="left", maintain_order="left")
        if (found["token"].eq_missing(index[label]) | index[label].is_null()).all():
            return (
                found["token_id"]
                .zip_with(index[label].is_not_null(), pl.Series([None], dtype=pl.Int64))
                .to_list()
            )
    return None


def answers_at(run: Run, index: pl.DataFrame, labels: Sequence[str], notes: list[str]) -> list[list[Answer]]:
    """For each label and sample. An example's label follows its prompt, and a token's follows that token."""
    rules = answer_rules(run)
    speller = Speller(run.tokenizer, rules or AnswerRules())
    known = {label: known_ids(run, index, label) for label in labels}
    asked = {
        label: list(
            zip(
                _texts_before(run, index, label),
                map(run.answers.texts, index[run.answers.whole(label)]),
                strict=True,
            )
        )
        for label in labels
        if known[label] is None
    }
    turn = speller.rules.turn
    if (
        turn.lead.strip()
        and not speller.rules.join
        and any(turn.opens(before) for own in asked.values() for before, _ in own)
    ):
        raise InputError(
            f"The chat template writes {turn.lead!r} before an answer, so the answer is not the next token. Turn "
            "thinking off with --chat-kwargs, or end each conversation with the start of the assistant's turn."
        )
    final = Site("resid_post", run.manifest.model.n_layers - 1)

    def first_logprobs(trials: list[tuple[int, list[Answer]]]) -> list[list[float]]:
        logprobs = log_softmax(run.readout(run.values(final, index[[line for line, _ in trials]])), axis=1)
        return [
            [float(np.logaddexp.reduce(own[first_tokens(each)])) for each in both]
            for own, (_, both) in zip(logprobs, trials, strict=True)
        ]

    if not run.manifest.model.random_init:
        predicting = np.flatnonzero(_predicts(run, index, list(asked)))
        lines = np.random.default_rng(0).permutation(predicting).tolist()
        notes += speller.settle(
            ((line, *own[line]) for line in lines for own in asked.values()), first_logprobs
        )
    return [
        [speller.spell(*each) for each in asked[label]]
        if (ids := known[label]) is None
        else [[] if each is None else [[each]] for each in ids]
        for label in labels
    ]


def first_tokens(answer: Answer) -> list[int]:
    return sorted({tokens[0] for tokens in answer})


def _predicts(run: Run, index: pl.DataFrame, labels: list[str]) -> np.ndarray:
    """Which samples are at the end of the text that these labels follow, so that their logits tell the join."""
    ends = run.marks.filter(mark="last").select("example_id", _end="position")
    ends = index.select(KEY).join(ends, on="example_id", how="left", maintain_order="left")
    return (ends["position"] >= ends["_end"]).to_numpy() | (not set(labels) & set(run.columns("examples")))


def _texts_before(run: Run, index: pl.DataFrame, label: str) -> list[str]:
    texts, generated = index["prompt"].to_list(), run.manifest.task.generation
    if label in run.columns("examples") and not generated:
        return texts
    own = (
        index["generated"] if label in run.columns("examples") else pl.repeat(True, index.height, eager=True)
    )
    tokens = dict(
        run.lines_of("tokens", index["example_id"].unique()).group_by("example_id").agg("token_id").rows()
    )
    lines = own.arg_true().to_list()
    ends = [
        tokens[example][: position + 1][-CONTEXT:] for example, position in index[lines].select(KEY).rows()
    ]
    for line, text in zip(lines, decode_after(run.tokenizer, ends), strict=True):
        texts[line] = text
    return texts
