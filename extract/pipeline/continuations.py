"""A corpus of prompts, made into one of prompts with what the model wrote after them."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import polars as pl
import xxhash
from tokenizers import Tokenizer

from ...schemas.examples import Mark
from ...schemas.sampling import GENERATED_MARKS, Sampling
from ...schemas.turns import REPLY_PART, Parts, Turn
from ...schemas.vocabulary import pieces_at, spell_out
from ...system.errors import InputError
from ...system.shelf import Shelf
from ...tasks.base import Task
from ...tasks.replies import ANSWER, ReplyRules, read_answer
from ..engine.answering import answer_table
from ..engine.decoding import Limits, stop_notes
from .corpus import Corpus, with_free_names

COLUMNS = {"continuation": pl.String, "stopped": pl.String, "prompt_id": pl.Int64, "sample": pl.Int64}
TAKEN = (*COLUMNS, "generated", REPLY_PART)


def require_free_names(task: Task) -> None:
    """Other labels can be renamed, but the answer's is found by its name."""
    if (name := task.answer_label(task.options) or "").lower() in TAKEN:
        raise InputError(f"With --generate, the name {name!r} is taken. Give the answer's column another.")


def with_continuations(
    prompts: Corpus,
    continuations: Sequence[Sequence[int]],
    sampling: Sampling,
    limits: Limits,
    rules: ReplyRules,
    tokenizer: Tokenizer,
    turn: Turn,
    request: str,
) -> Corpus:
    """`continuations` has each prompt's samples in turn. `request` is a digest of all but them."""
    owners = np.repeat(np.arange(len(prompts)), sampling.samples).tolist()
    lengths, lines = np.diff(prompts.starts)[owners], prompts.prompts[owners]
    prompt_ids = prompts.labels["example_id"].to_numpy()[owners]
    samples = np.tile(np.arange(sampling.samples), len(prompts))
    ids = prompt_ids * sampling.samples + samples
    described, answers, marks = [], [], []
    counts, spans = Counter[Any](), {name: [] for name in ("content", *Parts._fields)}
    for i, (new, (right, thinking)) in enumerate(
        zip(continuations, lines.select("answers", "thinking").rows(), strict=True)
    ):
        stopped, first = limits.stopped(new, lengths[i], sampling.max_new_tokens), int(lengths[i])
        pieces = spell_out(tokenizer, new[:-1] if stopped == "end" else new)
        parts = turn.parts(text := "".join(pieces), thinking)
        prediction, correct, span = read_answer(
            rules.task.judge, rules.pattern, right, text, parts, stopped == "end"
        )
        found = rules.marks(int(prompt_ids[i]), text, {"reply": (0, len(text)), **parts._asdict()})
        places = [*zip(GENERATED_MARKS, (0, len(new) - 1), strict=True)]
        places += [
            (mark.name, pieces_at(pieces, mark.span)[-1])
            for mark in [*found, *([Mark(ANSWER, span)] if span else [])]
        ]
        marks += [(ids[i], name, first + place) for name, place in dict.fromkeys(places)]
        described.append((text, stopped, prompt_ids[i], samples[i]))
        answers.append((prediction, correct))
        own = {name: pieces_at(pieces, each or (0, 0)) for name, each in parts._asdict().items()}
        own["content"] = own.get(rules.mean_over) or range(max(len(pieces), 1))
        for name, positions in own.items():
            spans[name].append([first + positions.start, first + positions.stop] if positions else [])
        counts.update(
            [stopped],
            unanswered=prediction is None and bool(right),
            empty=not pieces,
            thinking=not parts.response,
        )

    notes = [*prompts.notes, *stop_notes(counts, len(ids), sampling.max_new_tokens, limits)]
    if counts["thinking"]:
        notes.append(
            f"{counts['thinking']:,} of the texts end among their thoughts, and so have no response."
        )
    if counts["unanswered"]:
        notes.append(f"{counts['unanswered']:,} of the texts have no finished answer, and count as wrong.")
    if counts["empty"]:
        notes.append(f"{counts['empty']:,} of the texts are only the token that ends them.")
    labels = with_free_names(prompts.labels, TAKEN, notes)[owners].drop("example_id")
    own = pl.DataFrame(described, COLUMNS, orient="row").select(pl.Series("example_id", ids), pl.all())
    keys = own.select("example_id", _prompt="prompt_id")
    of_prompts = keys.join(
        prompts.marks.rename({"example_id": "_prompt"}), on="_prompt", maintain_order="left_right"
    )
    of_replies = pl.DataFrame(
        marks, {"example_id": pl.Int64, "mark": pl.String, "position": pl.Int64}, orient="row"
    )
    tokens, texts, state = Shelf(), Shelf(), xxhash.xxh3_128(request.encode())
    for owner, new in zip(owners, continuations, strict=True):
        tokens.append(sequence := np.append(prompts.sequence(owner), new).astype(np.int32).tobytes())
        texts.append(bytes(prompts.texts.read(owner)))
        state.update(sequence)
    starts = np.append(0, np.cumsum(lengths + list(map(len, continuations))))
    state.update(starts.tobytes())
    return Corpus(
        labels=own.hstack(labels.get_columns()),
        prompts=lines.with_columns(
            pl.Series(name, each, pl.List(pl.Int32))
            for name, each in spans.items()
            if rules.averaged or name != "content"
        ),
        marks=pl.concat([of_prompts.drop("_prompt"), of_replies], how="diagonal").sort(
            "example_id", maintain_order=True
        ),
        texts=texts,
        tokens=tokens,
        dtype=prompts.dtype,
        starts=starts,
        highest=max(prompts.highest, *map(max, continuations)),
        digest=state.hexdigest(),
        notes=notes,
        around=prompts.around,
        source_column="prompt_id",
        prompt_lengths=lengths,
        answers=answer_table(answers, False),
    )
