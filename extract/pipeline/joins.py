"""Letting a run's model choose how answers join their prompts, before any is scored."""

from collections.abc import Iterator

import numpy as np
import polars as pl

from ...schemas.spelling import AnswerRules
from ...system.terminal import say
from ..engine.answering import answer_logprobs
from ..engine.batcher import Batcher
from ..engine.passes import Engine
from .building import build_corpus
from .handlers import TextHandler
from .job import Job


def choose_joins(job: Job, engine: Engine) -> None:
    """Untrained weights have no say, and a run that scores no answer leaves the choice to later commands."""
    handler, corpus = job.handler, job.corpus
    if (
        not isinstance(handler, TextHandler)
        or not job.options.predict
        or job.sampling
        or job.options.random_init
    ):
        return
    texts = corpus.prompts.select(pl.concat_list("answers", "wrong", "choices")).to_series()

    def asked() -> Iterator[tuple[int, str, list[str]]]:
        for index in (
            np.random.default_rng(0).permutation(np.flatnonzero(texts.list.len().to_numpy())).tolist()
        ):
            yield index, str(corpus.text(index)), texts[index].to_list()

    batcher = Batcher(
        engine.adapter, engine.abilities.packs, job.options.batch_tokens, engine.abilities.most_packed
    )
    notes = handler.speller.settle(
        asked(),
        lambda trials: answer_logprobs(
            engine,
            batcher,
            job.model.limits.context,
            [(corpus.sequence(index), both) for index, both in trials],
        ),
    )
    if notes:  # a usual join that is not in doubt gets none
        _respell(job, handler, handler.speller.rules)
        job.corpus.notes += notes
    for note in notes:
        say(note)


def keep_joins(job: Job, begun: AnswerRules | None) -> None:
    """Take those with which the run was begun, by this process or another."""
    if isinstance(handler := job.handler, TextHandler):
        if begun is None:
            handler.against = None  # its finished parts have none
        elif begun != handler.speller.rules:
            _respell(job, handler, begun)


def _respell(job: Job, handler: TextHandler, rules: AnswerRules) -> None:
    if not job.sampling:
        handler.start(rules)
        job.arrange(build_corpus(job.table, handler))
